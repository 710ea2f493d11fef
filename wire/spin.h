#pragma once

#include <chrono>
#include <thread>

#include "kernels/cpu/runtime/host_limits.h"

namespace embedshard::wire {

// Asks `ready` again and again for up to `longest`, if the process has cores to spare, and returns
// whether it has said yes. A sleeping core takes longer to wake than a small call takes.
template <typename Ready>
bool Spin(std::chrono::nanoseconds longest, Ready ready) {
  constexpr int kCoresToSpin = 8;
  static const bool spare_cores = kernels::cpu::UsableCores() >= kCoresToSpin;
  const auto end = std::chrono::steady_clock::now() + longest;
  while (spare_cores && std::chrono::steady_clock::now() < end) {
    if (ready()) return true;
    std::this_thread::yield();
  }
  return false;
}

}  // namespace embedshard::wire
