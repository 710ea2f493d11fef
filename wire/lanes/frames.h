// A lane's frames, as lane.proto describes them.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "embedshard/v1/lane.pb.h"
#include "wire/lanes/socket.h"

namespace embedshard::wire {

// Its first byte begins neither HTTP/2 nor TLS.
inline constexpr std::string_view kLaneGreeting = "embedshard lane 1\n";

inline constexpr int kMostLanes = 64;
inline constexpr int64_t kLargestLaneMessage = int64_t{1} << 20;
inline constexpr int64_t kLargestLanePayload = INT32_MAX;
// A smaller share is sent sooner than a thread wakes to send it.
inline constexpr int64_t kLeastShare = int64_t{384} << 10;
// A client takes no lane that is older, and a shard closes an idle one of twice that age. That
// retires old certificates.
inline constexpr std::chrono::minutes kLaneLife(10);

// The bytes of a payload that are still to cross one lane.
struct Share {
  bool empty() const { return next == end; }

  int64_t next = 0;
  int64_t end = 0;
};

Share ShareOf(int64_t payload_size, int place, int lanes);

// Queues the start of a frame.
absl::Status QueueHead(const google::protobuf::MessageLite& head, std::string_view message,
                       LaneSocket& socket);

// Reads one head after another. A failure is UNAVAILABLE.
class HeadReader {
 public:
  // False if it must wait for more. A head that it gives is within lane.proto's limits.
  absl::StatusOr<bool> Read(LaneSocket& socket, v1::LaneRequest& head);
  absl::StatusOr<bool> Read(LaneSocket& socket, v1::LaneReply& head);

  bool begun() const { return !bytes_.empty(); }

 private:
  absl::StatusOr<bool> Parse(LaneSocket& socket, google::protobuf::MessageLite& head);

  std::string bytes_;
};

absl::Status BadFrame();

}  // namespace embedshard::wire
