#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace embedshard {

// Runs `task` on a thread of its own, a period after the last run, until the result is dropped. The
// task's argument tells it when that has begun.
inline std::jthread Every(std::chrono::milliseconds period,
                          std::function<void(const std::function<bool()>& stopped)> task) {
  return std::jthread([period, task = std::move(task)](const std::stop_token& stop) {
    const std::function<bool()> stopped = [&] { return stop.stop_requested(); };
    std::mutex mutex;
    std::condition_variable_any woken;
    for (std::unique_lock lock(mutex); !woken.wait_for(lock, stop, period, stopped);) task(stopped);
  });
}

}  // namespace embedshard
