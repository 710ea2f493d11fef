#pragma once

#include <cstdint>

#include "kernels/cpu/runtime/instructions.h"
#include "kernels/cpu/runtime/thread_pool.h"
#include "kernels/cpu/runtime/vectors.h"

namespace embedshard::kernels::cpu {

// The threads and the instruction set that kernels run on.
class Executor {
 public:
  Executor(int threads, Instructions instructions) : pool_(threads), instructions_(instructions) {}

  ThreadPool& pool() { return pool_; }

  // Calls task(isa, i) for each i in [0, count), where `isa` is a value of a type in vectors.h.
  // `work` is about how many elements all the tasks touch; a little is not worth waking a thread.
  template <typename Task>
  void Run(int64_t count, int64_t work, const Task& task) {
    const auto run = [&](int64_t i) { Vectorized([&](auto isa) { task(isa, i); }); };
    if (work >= kParallelWork) {
      pool_.Run(count, run);
    } else {
      for (int64_t i = 0; i < count; ++i) run(i);
    }
  }

 private:
  static constexpr int64_t kParallelWork = 1 << 17;

  template <typename Function>
  void Vectorized(const Function& function) const {
#ifdef __x86_64__
    if (instructions_ == Instructions::kBest && Avx2::Supported()) {
      Avx2::Call(function);
      return;
    }
#endif
    Baseline::Call(function);
  }

  ThreadPool pool_;
  [[maybe_unused]] Instructions instructions_;
};

}  // namespace embedshard::kernels::cpu
