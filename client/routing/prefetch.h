#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "client/routing/pending_lookup.h"
#include "client/session/session.h"

namespace embedshard::client {

// What a Prefetched is a handle to: a lookup whose rows are fetched in the background. An exact one
// has them come with the client's next step, or fetches them after it, and again in Finish if
// anything has changed since.
class Prefetch {
 public:
  static std::shared_ptr<Prefetch> Start(std::shared_ptr<Connection> connection,
                                         std::unique_ptr<PendingLookup> lookup, bool exact);
  ~Prefetch();

  absl::Status Finish(std::span<const MatrixView> outputs, std::vector<SavedFeature>* saved,
                      uintptr_t stream, bool in_stream_order);

 private:
  Prefetch(std::shared_ptr<Connection> connection, std::unique_ptr<PendingLookup> lookup,
           bool exact)
      : connection_(std::move(connection)), lookup_(std::move(lookup)), exact_(exact) {}

  void SendAhead();
  void Launch();

  const std::shared_ptr<Connection> connection_;
  const std::unique_ptr<PendingLookup> lookup_;
  const bool exact_;
  const std::function<void()> launch_ = [this] { Launch(); };
  std::atomic<bool> abandoned_ = false;
  const std::function<bool()> ask_abandoned_ = [this] { return abandoned_.load(); };
  std::atomic<bool> finished_ = false;
  Mutex mutex_;
  bool may_launch_ ABSL_GUARDED_BY(mutex_) = true;
  std::shared_ptr<Ride> ride_ ABSL_GUARDED_BY(mutex_);
  Pipeline::Handle task_ ABSL_GUARDED_BY(mutex_);  // The latest.
  int64_t changes_ ABSL_GUARDED_BY(mutex_) = -1;   // The context's, when the fetch began.
};

}  // namespace embedshard::client
