// The seam between a client's calls and the ways in which their payloads travel. Routing, numbering
// and retries lie above it, and a shard's admission and validation below it.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/tensor.pb.h"
#include "google/protobuf/message_lite.h"
#include "wire/door.h"
#include "wire/payload.h"

namespace embedshard::wire {

// True if trying again may help. gRPC gives the last two for a connection that is closed under a
// call. A shard gives neither.
inline bool IsTransient(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status) || absl::IsUnknown(status);
}

// What the calls of one round trip to the shards have in common.
struct RoundTrip {
  const std::string& path;            // As in "/embedshard.v1.Shard/Lookup".
  std::chrono::milliseconds timeout;  // Of each attempt.
  Pools* pools = nullptr;             // Where payloads lie. Null: the calls are plain messages.
  uint64_t writer = 0;                // If the calls are parts.
  int64_t request_bytes = 0;          // This and the next sum all the calls' payloads.
  int64_t reply_bytes = 0;
  bool lends = false;                 // An attempt has a Shortcut with the caller's memory in it.
  std::function<bool()> interrupted;  // Asked on the calling thread during long transfers.
  std::string_view space;             // The namespace.
};

// What a round trip has cost. statistics.h says more.
struct Traffic {
  int64_t sent_bytes = 0;
  int64_t received_bytes = 0;
  int64_t shared_bytes = 0;
  double upload_seconds = 0;
  double call_seconds = 0;
  double download_seconds = 0;
};

// What can spare a shard in the client's process some work. Other carriers ignore it.
struct Shortcut {
  // The payload is the caller's own memory. The attempt must not end while the shard may read it.
  bool payload_is_lent = false;
  Payload reply_room;               // Likewise. If it is used, it becomes the reply's payload.
  std::optional<uintptr_t> stream;  // This and the rest are as in Handover.
  std::shared_ptr<const std::vector<kernels::KeySummary>> summaries;
  std::shared_ptr<const std::vector<int64_t>> id_limits;
};

// One try at one call.
struct Attempt {
  int endpoint = 0;  // An index into the addresses that the carrier was made for.
  const google::protobuf::MessageLite* request = nullptr;
  google::protobuf::MessageLite* reply = nullptr;
  Payload payload;
  int64_t reply_bytes = 0;         // Of the reply's payload.
  bool reply_may_be_bare = false;  // It may have no payload after all.
  Shortcut shortcut;
  uint64_t epoch = 0;
  v1::Envelope envelope;  // Carriers add how the payloads travel.
  bool retry = false;  // An earlier attempt has failed, and the shard may still be at work on it.

  // The results.
  absl::Status status;
  bool uncertain = false;  // It has failed, and the shard may have acted on it all the same.
  std::optional<v1::Envelope> reply_envelope;  // Set once the shard has answered.
  Payload reply_payload;
};

// The attempts of one round trip. One thread at a time may call it. Every attempt that is started
// must be awaited, and must not move until then.
class Flight {
 public:
  virtual ~Flight() = default;

  // May wait for large payloads to be sent, but not for replies.
  virtual void Start(std::span<Attempt* const> attempts) = 0;
  // An attempt that has ended, well or not. Null if there is none yet, after `patience` at most.
  virtual Attempt* Await(std::chrono::nanoseconds patience) = 0;
  // Makes all attempts end soon.
  virtual void Cancel() = 0;
};

// Takes requests and their payloads to a list of shards, and brings back the replies. It never
// retries. Any thread may call it.
class Carrier {
 public:
  virtual ~Carrier() = default;

  // Room for a request's payload, from where it travels best. `pools` must outlive the carrier.
  virtual absl::StatusOr<Payload> NewPayload(int endpoint, Pools& pools, int64_t size) = 0;
  // True if every shard works on payloads where they lie, so that their size costs little.
  virtual bool SharesDevice(Pools& pools) const = 0;

  // The arguments must outlive the result, which adds to `traffic`.
  virtual std::unique_ptr<Flight> Begin(const RoundTrip& round_trip, Traffic& traffic) = 0;
};

}  // namespace embedshard::wire
