#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/host_memory.h"
#include "kernels/cpu/runtime/slices.h"
#include "kernels/cpu/runtime/sort.h"
#include "kernels/rules/update_rule.h"

namespace embedshard::kernels::cpu {

// What the kernels of one back end reuse from call to call. Nothing in it carries over.
struct Workspace {
  Workspace(int threads, Instructions instructions) : executor(threads, instructions) {}

  Executor executor;
  std::atomic<int64_t> scratch_bytes = 0;  // Of `scratch` and of all plans.
  Scratch scratch{scratch_bytes};
  Slices slices;
  Sorter sorter;
  std::vector<SortList> sort_lists;
  std::vector<UpdateRule> rules;
};

}  // namespace embedshard::kernels::cpu
