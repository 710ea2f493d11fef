#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/host_port.h"
#include "base/mutex.h"
#include "base/stopwatch.h"
#include "base/task_queue.h"
#include "wire/lanes/socket.h"

namespace embedshard::client {

// What lanes to any shard are opened with.
struct LaneDialer {
  std::unique_ptr<wire::TlsSource> tls;  // Null if there is no TLS.
  std::string tls_server_name;
  std::atomic<bool> stopping = false;
  TaskQueue threads{8};
};

// One shard's lanes. They are opened in the background, as calls first want them. Any thread may
// call it.
class LanePool : public std::enable_shared_from_this<LanePool> {
 public:
  struct Lane {
    explicit Lane(Descriptor connection) : socket(std::move(connection)) {}

    wire::LaneSocket socket;
    const Clock::time_point opened = Clock::now();
  };
  // It closes with its last reference, unless it has been given to Return.
  using Lease = std::shared_ptr<Lane>;

  // The dialer must outlive all calls.
  LanePool(LaneDialer& dialer, HostPort address, int most)
      : dialer_(dialer), address_(std::move(address)), most_(most) {}

  // Begins to open lanes until this many are idle, as far as there may be more.
  void Prepare(int count);
  // Takes up to that many. It waits until `deadline` for those that are being opened, unless the
  // last attempt to open one has failed.
  std::vector<Lease> Take(int count, Clock::time_point deadline);
  // For one that is between calls.
  void Return(Lease lane);

  // For when gRPC has reached the shard. Gives the reason, once, if that shows that lanes cannot.
  std::optional<std::string> NoteReached();

 private:
  void Open();

  LaneDialer& dialer_;
  const HostPort address_;
  const int most_;
  const std::shared_ptr<std::atomic<int>> open_ = std::make_shared<std::atomic<int>>(0);

  Mutex mutex_;
  std::condition_variable opened_;
  std::vector<Lease> idle_ ABSL_GUARDED_BY(mutex_);
  int opening_ ABSL_GUARDED_BY(mutex_) = 0;
  int failures_ ABSL_GUARDED_BY(mutex_) = 0;  // Since the last success.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point try_again_ ABSL_GUARDED_BY(mutex_);
  bool reached_ ABSL_GUARDED_BY(mutex_) = false;  // By gRPC, since the first of those.
  bool told_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace embedshard::client
