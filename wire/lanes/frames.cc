#include "wire/lanes/frames.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/status_macros.h"

namespace embedshard::wire {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kLargestHead = 8192;
constexpr int64_t kShareGrain = 4096;
constexpr int64_t kLargestReplyMessage = int64_t{16} << 20;

bool Within(int64_t value, int64_t most) { return value >= 0 && value <= most; }

}  // namespace

absl::Status BadFrame() { return absl::UnavailableError("the lane has carried a bad frame"); }

Share ShareOf(int64_t payload_size, int place, int lanes) {
  const int64_t shares = std::clamp<int64_t>(payload_size / kLeastShare, 1, lanes);
  const int64_t grains = (payload_size + shares * kShareGrain - 1) / (shares * kShareGrain);
  return {std::min(payload_size, place * grains * kShareGrain),
          std::min(payload_size, (place + 1) * grains * kShareGrain)};
}

absl::Status QueueHead(const google::protobuf::MessageLite& head, std::string_view message,
                       LaneSocket& socket) {
  const auto size = static_cast<uint32_t>(head.ByteSizeLong());
  std::string bytes(reinterpret_cast<const char*>(&size), sizeof(size));
  bytes += head.SerializeAsString();
  bytes += message;
  return socket.Queue(bytes);
}

absl::StatusOr<bool> HeadReader::Parse(LaneSocket& socket, google::protobuf::MessageLite& head) {
  uint32_t size = 0;
  ES_ASSIGN_OR_RETURN(bool whole, socket.ReadUpTo(sizeof(size), bytes_));
  if (!whole) return false;
  std::memcpy(&size, bytes_.data(), sizeof(size));
  if (size > kLargestHead) return BadFrame();
  ES_ASSIGN_OR_RETURN(whole, socket.ReadUpTo(sizeof(size) + size, bytes_));
  if (!whole) return false;
  if (!head.ParseFromArray(bytes_.data() + sizeof(size), static_cast<int>(size))) return BadFrame();
  bytes_.clear();
  return true;
}

absl::StatusOr<bool> HeadReader::Read(LaneSocket& socket, v1::LaneRequest& head) {
  ES_ASSIGN_OR_RETURN(const bool whole, Parse(socket, head));
  if (!whole) return false;
  if (Within(head.lanes(), kMostLanes) && Within(head.place(), head.lanes() - 1) &&
      Within(head.payload_size(), kLargestLanePayload) &&
      Within(head.reply_size(), kLargestLanePayload) &&
      Within(head.message_size(), head.place() == 0 ? kLargestLaneMessage : 0)) {
    return true;
  }
  return BadFrame();
}

absl::StatusOr<bool> HeadReader::Read(LaneSocket& socket, v1::LaneReply& head) {
  ES_ASSIGN_OR_RETURN(const bool whole, Parse(socket, head));
  if (!whole) return false;
  if (Within(head.code(), static_cast<int>(absl::StatusCode::kUnauthenticated)) &&
      Within(head.message_size(), kLargestReplyMessage) &&
      Within(head.payload_size(), kLargestLanePayload)) {
    return true;
  }
  return BadFrame();
}

}  // namespace embedshard::wire
