#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/batch.h"
#include "kernels/cuda/runtime/memory.h"
#include "kernels/cuda/runtime/queue.h"

namespace embedshard::kernels::cuda {

// For each id of a batch, a pair (row, term), sorted by table, then row, then position in the
// batch. The term says where the id's gradient is.
struct SortedPlan : Plan {
  struct Table {
    absl::InlinedVector<int32_t, 4> features;  // Those with ids, in the batch's order.
    uint32_t first_pair = 0;
    uint32_t pairs = 0;
  };

  // A feature's terms count from `first_term`, through its bags or, where ids in one bag differ in
  // what they receive, through its ids.
  struct Feature {
    uint32_t first_term = 0;
    bool term_is_position = false;
    const uint32_t* bag_of_position = nullptr;  // Set where terms are positions in uneven bags.
    const int32_t* mean_counts = nullptr;
  };

  explicit SortedPlan(Queue& queue) : memory(queue.scratch_bytes()) {}

  Scratch memory;
  std::vector<Table> tables;
  std::vector<Feature> features;
  const uint2* pairs = nullptr;
};

// Enqueues the work that fills `plan`. Takes the queue's scratch.
absl::Status MakePlan(const Batch& batch, SortedPlan& plan, Queue& queue);

}  // namespace embedshard::kernels::cuda
