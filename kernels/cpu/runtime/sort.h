// A stable radix sort of 32-bit pairs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/runtime/thread_pool.h"

namespace embedshard::kernels::cpu {

struct Pair {
  uint32_t key;
  uint32_t value;
};

struct SortList {
  Pair* pairs = nullptr;
  Pair* spare = nullptr;  // Room for as many again.
  int64_t size = 0;       // Below 2^32.
  uint32_t largest_key = 0;
};

class Sorter {
 public:
  // Sorts each list by key. A list that is large beside the others is shared between the threads,
  // and the rest are sorted by one thread each.
  void Sort(std::span<const SortList> lists, ThreadPool& pool);

 private:
  std::vector<uint32_t> counts_;  // A histogram for each thread.
};

}  // namespace embedshard::kernels::cpu
