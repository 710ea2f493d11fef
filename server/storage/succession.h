#pragma once

#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "server/storage/table_partition.h"
#include "wire/work.h"

namespace embedshard::server {

// Passes a partition's memory to its heir, which has an altered definition. Only what must change
// is allocated or copied. Only the holder of the device may call it.
class Succession {
 public:
  // `step` is the heir's, if it is not to be the old one's.
  Succession(std::shared_ptr<TablePartition> old, TablePartition& heir, std::optional<int64_t> step)
      : old_(std::move(old)), heir_(heir), step_(step) {}

  std::optional<int64_t> step() const { return step_; }

  // Gets the memory that the heir needs for the present rows. The old one stays in use, whether or
  // not this fails.
  absl::Status MakeRoom(wire::Work& work);
  // That, and writes the old one's cache back. Unless rows change after it, only the device can
  // fail the next.
  absl::Status Prepare(wire::Work& work);
  absl::Status Complete(wire::Work& work);

 private:
  size_t KeptFields() const;
  int64_t Slots() const { return heir_.keyed() ? old_->slots() : heir_.local_rows(); }

  std::shared_ptr<TablePartition> old_;
  TablePartition& heir_;
  const std::optional<int64_t> step_;
  std::unique_ptr<Storage> fresh_;  // Has only rows and a cache.
};

}  // namespace embedshard::server
