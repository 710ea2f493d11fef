// For commands that have something to finish or undo before they stop.
#pragma once

#include <atomic>
#include <csignal>
#include <initializer_list>

namespace embedshard::cli {

inline std::atomic<bool>& Signalled() {
  static constinit std::atomic<bool> signalled = false;
  return signalled;
}

// The first SIGINT or SIGTERM sets that flag. The second of a kind ends the process.
inline void CatchSignals() {
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int caught) {
      Signalled() = true;
      std::signal(caught, SIG_DFL);
    });
  }
}

}  // namespace embedshard::cli
