#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <stop_token>
#include <utility>

#include "absl/status/status.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/store/file_threads.h"

namespace embedshard::server {

// Work on a thread of its own, which a client asks about until it is done. The destructor waits.
class LongTask {
 public:
  // How long a call waits for its work before it reports progress.
  static constexpr std::chrono::milliseconds kPatience{200};

  LongTask(std::stop_token stop, std::function<absl::Status(Pacer&)> work)
      : pacer_{std::move(stop)},
        result_(std::async(std::launch::async, std::move(work), std::ref(pacer_))) {}

  bool done() const {
    return result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  void Wait() const { result_.wait(); }
  bool succeeded() const { return done() && result_.get().ok(); }

  // Waits a little. Returns the work's failure once it is done.
  absl::Status Await(v1::Progress& progress) const {
    progress.set_done(result_.wait_for(kPatience) == std::future_status::ready);
    progress.set_bytes(pacer_.bytes);
    progress.set_total_bytes(progress.done() ? pacer_.bytes : pacer_.total_bytes);
    return progress.done() ? result_.get() : absl::OkStatus();
  }

 private:
  Pacer pacer_;
  const std::shared_future<absl::Status> result_;
};

}  // namespace embedshard::server
