#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "base/mutex.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/registry.h"
#include "server/lanes/lane.h"

namespace embedshard::server {

// Drives any number of lanes on a fixed number of threads, which sleep in epoll. A lane has a
// thread only while its bytes flow. Any thread may call it.
class LaneServer {
 public:
  // `tls` may be null. The other arguments must outlive the result.
  static absl::StatusOr<std::unique_ptr<LaneServer>> Start(ServiceDoor& door, Service& service,
                                                           std::unique_ptr<wire::TlsSource> tls,
                                                           prometheus::Registry& registry);
  // Gives replies that are ready a few seconds to be sent.
  ~LaneServer();

  // Takes a non-blocking connection whose first bytes are yet to be read.
  void Add(Descriptor connection);
  // Sends heartbeats, and closes the lanes that have expired. Call it several times a second.
  void Expire(Clock::time_point now);

 private:
  class Slot;

  LaneServer(ServiceDoor& door, Service& service, std::unique_ptr<wire::TlsSource> tls,
             prometheus::Registry& registry);

  void Work();
  // True if it has moved a call along, so that more may come soon.
  bool Serve(uint64_t number);
  std::vector<std::shared_ptr<Slot>> Slots() const;

  const std::unique_ptr<wire::TlsSource> tls_;
  LaneResources resources_;
  prometheus::Gauge& open_;
  prometheus::Counter& calls_;
  const Descriptor epoll_;
  const Descriptor stop_;
  std::atomic<int> idle_ = 0;
  std::atomic<bool> spinning_ = false;
  mutable Mutex mutex_;
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, std::shared_ptr<Slot>> slots_ ABSL_GUARDED_BY(mutex_);
  // Those that may not be idle, so that the rest cost Expire nothing.
  std::map<uint64_t, std::shared_ptr<Slot>> watched_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point swept_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  std::vector<std::jthread> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
