// Divides lists of ids, with their bags, among the partitions that hold them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/session/session.h"
#include "kernels/batch.h"
#include "wire/work.h"

namespace embedshard::client {

// What one partition gets. One with no ids gets nothing.
struct Share {
  kernels::Feature feature;  // With kMean on several partitions, it has the size of each whole bag.
  // For each row of its output, the row of the whole output that it belongs to. Bags of which it
  // has no id are left out. Empty where the table has one partition, whose output is the whole.
  IndexView places;
  uint32_t index = 0;  // Among the features of its shard's lookup.

  bool empty() const { return feature.ids.empty(); }
  int64_t rows() const { return empty() ? 0 : feature.outputs(); }
};

struct Split {
  // True if the shares' outputs are to be added, rather than only put in their places.
  bool partial_sums() const { return several_partitions() && pooling != Pooling::kNone; }
  bool several_partitions() const { return shares.size() > 1; }

  Pooling pooling = Pooling::kNone;
  SharedLayout layout;        // Null for a batch that has gone to the one shard as it was.
  std::vector<Share> shares;  // One for each partition.
};

struct Divisible {
  const TableState* table;
  SharedLayout layout;
  kernels::Feature feature;  // It has been checked, and its pooling is not kMax.
  Split* split;              // The result.
};

// Ids keep their order within each share. The shares point into the features' arrays, or into what
// this adds to `memory`.
absl::Status Divide(std::span<const Divisible> lists, wire::Work& work,
                    std::vector<kernels::Loan>& memory);

}  // namespace embedshard::client
