#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "client/transport/workspace.h"
#include "embedshard/client/options.h"
#include "embedshard/client/statistics.h"
#include "google/protobuf/message_lite.h"
#include "wire/carrier.h"
#include "wire/lineage.h"

namespace embedshard::client {

class DirectCarrier;
class LaneCarrier;
class Primaries;
struct Endpoints;
class SharedMemoryCarrier;
struct SharingOffer;

// One request for each shard, in their order. Null skips the shard.
using Requests = std::vector<const google::protobuf::MessageLite*>;

// What one shard is asked, and what comes of it.
struct ShardCall {
  const google::protobuf::MessageLite* request = nullptr;  // Null skips the shard.
  google::protobuf::MessageLite* reply = nullptr;
  wire::Payload payload;
  int64_t reply_bytes = 0;  // Of the reply's payload.
  // If set, it is called on OUT_OF_RANGE to change the request and the payload for another attempt.
  std::function<void(ShardCall&)> if_forgotten;
  wire::Shortcut shortcut;  // Lend memory only if Transport::HandsOver.
  // Set if the reply may lack its payload. It is called before a retry, to stop asking for one:
  // there may be no room for it.
  std::function<void()> go_without_payload;

  absl::Status status;  // A failure names its shard.
  wire::Payload reply_payload;
  bool uncertain = false;  // An attempt has failed in a way that leaves its effect unknown.
};

// For all the calls of one round trip to the shards.
struct CallOptions {
  std::string path;  // As in "/embedshard.v1.Shard/Lookup".
  std::chrono::milliseconds timeout;
  std::chrono::milliseconds retry_timeout{0};  // The method must be safe to retry.
  // For a method that touches rows: it is refused unless the shards are in the epoch that the
  // client knows. Its payloads are in this workspace's memory.
  Workspace* workspace = nullptr;
  uint64_t writer = 0;
  const std::function<bool()>* interrupted = nullptr;  // Null: FleetOptions::interrupted.
  wire::Pools* pools = nullptr;  // In place of a workspace's, for calls that expect no epoch.
};

// Which rows a client takes a shard to have.
struct Expectation {
  uint64_t epoch = 0;
  wire::Lineage lineage;
};

// Makes calls to a list of shards, through a Carrier, and retries them, at another copy if that has
// taken over. Any thread may call it, except for Reorder.
class Transport {
 public:
  static absl::StatusOr<std::unique_ptr<Transport>> Open(const std::vector<std::string>& addresses,
                                                         const FleetOptions& options);
  ~Transport();

  int size() const { return static_cast<int>(peers_.size()); }
  const std::string& address(int shard) const { return peers_[shard].address; }
  int copies(int shard) const { return peers_[shard].copies; }
  Endpoints endpoints(int shard) const;
  Primaries& primaries() const { return *primaries_; }
  // Names a shard in a message.
  const std::string& label(int shard) const { return peers_[shard].label; }
  const std::string& space() const { return options_.space; }
  const std::function<bool()>& interrupted() const { return options_.interrupted; }

  // Moves connection i to place indices[i], which is the index of its shard.
  void Reorder(std::span<const int> indices);
  // One for each shard. A round trip keeps those that it began with, so it sees one epoch.
  void Expect(std::vector<Expectation> expectations);
  std::vector<Expectation> expectations() const;
  // Takes up as much of a shard's offer as the options allow. Call it before any other thread has
  // the transport.
  void Share(int shard, const SharingOffer& offer);
  // True if the shards are in this process, and on the workspace's device.
  bool HandsOver(Workspace& workspace) const;
  // True if every shard shared the workspace's own memory at that time.
  bool SharesDevice(Workspace& workspace) const;
  // Room for a payload to or from a shard: in a shared buffer, where that helps.
  absl::StatusOr<wire::Payload> NewPayload(int shard, Workspace& workspace, int64_t size);

  // Makes all the calls, one for each shard, at once. Each is retried by itself: a shard that waits
  // for other ranks must not keep this one's part from another.
  void Exchange(const CallOptions& options, std::span<ShardCall> calls);

  // The same for messages with no payloads. A shard that is skipped gets an empty reply.
  template <typename Reply>
  std::vector<absl::StatusOr<Reply>> Ask(
      const CallOptions& options, std::span<const google::protobuf::MessageLite* const> requests) {
    std::vector<absl::StatusOr<Reply>> results(requests.size(), Reply());
    std::vector<ShardCall> calls;
    for (size_t i = 0; i < requests.size(); ++i) calls.push_back({requests[i], &*results[i]});
    Exchange(options, calls);
    for (size_t i = 0; i < results.size(); ++i) {
      if (!calls[i].status.ok()) results[i] = calls[i].status;
    }
    return results;
  }

  // Of the fleet's layout. From then on, once the transport finds that the fleet has a later one,
  // the calls that have not ended are ABORTED. Call it before any other thread has the transport.
  void set_version(int64_t version) { version_ = version; }
  int64_t version() const { return version_; }
  bool outdated() const { return outdated_; }
  void MarkOutdated() { outdated_ = true; }
  // True if that is why some of these calls have failed.
  bool HasOutdated(std::span<const ShardCall> calls) const;
  // Asks shard 0, and takes a moment at most. Returns outdated().
  bool LookForResize();

  // Adds to that one's statistics from now on. Call it before any other thread has the transport.
  void CountWith(const Transport& other) { totals_ = other.totals_; }
  void Count(const Statistics& more);
  Statistics statistics() const;
  std::vector<ShardTimes> shard_times() const;

 private:
  class FanOut;

  struct Peer {
    int endpoint;  // Its first copy's place in the list that the carrier was made for.
    int copies;
    std::string address;
    std::string label;
  };

  struct Totals {
    Mutex mutex;
    Statistics statistics ABSL_GUARDED_BY(mutex);
    std::vector<ShardTimes> shards ABSL_GUARDED_BY(mutex);  // With no addresses.
  };

  explicit Transport(const FleetOptions& options);
  // How long the shard has been paused, if it is. `otherwise` stands in if it does not say.
  std::optional<std::chrono::milliseconds> PauseOf(int shard, std::chrono::milliseconds otherwise);
  void NoteLineage(int shard, const Expectation& met);

  const FleetOptions options_;
  std::vector<Peer> peers_;
  mutable Mutex mutex_;
  std::vector<Expectation> expectations_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Totals> totals_ = std::make_shared<Totals>();
  int64_t version_ = 0;
  std::atomic<bool> outdated_ = false;
  // Each leaves what it cannot carry to the one before.
  std::unique_ptr<wire::Carrier> grpc_;
  std::unique_ptr<LaneCarrier> lanes_;
  std::unique_ptr<SharedMemoryCarrier> shared_;
  std::unique_ptr<DirectCarrier> carrier_;
  std::unique_ptr<Primaries> primaries_;
};

inline absl::Status Outdated() { return absl::AbortedError("the fleet has been resized"); }

template <typename Reply>
using Replies = std::vector<absl::StatusOr<Reply>>;

template <typename Reply>
absl::Status FirstError(const Replies<Reply>& results) {
  for (const absl::StatusOr<Reply>& result : results) ES_RETURN_IF_ERROR(result.status());
  return absl::OkStatus();
}

inline absl::Status FirstError(const std::vector<ShardCall>& calls) {
  for (const ShardCall& call : calls) ES_RETURN_IF_ERROR(call.status);
  return absl::OkStatus();
}

}  // namespace embedshard::client
