// A stable radix sort of many lists of (key, value) pairs at once, each on only the bits of its
// keys.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/cuda/sort/sort_list.h"

namespace embedshard::kernels::cuda {

// Reads no list's `from` or `to`.
size_t SortPairsScratchBytes(std::span<const SortList> lists, const Queue& queue);

// Enqueues the sort, in a number of launches that does not grow with the lists.
absl::Status SortPairs(std::span<const SortList> lists, std::byte* scratch, Queue& queue);

}  // namespace embedshard::kernels::cuda
