#pragma once

#include <algorithm>
#include <cstdint>

#include "embedshard/v1/checkpoint.pb.h"
#include "table/planner.h"

namespace embedshard::wire {

inline v1::Room Encode(const Room& room) {
  v1::Room message;
  message.set_on_gpu(room.on_gpu);
  message.set_total_bytes(room.total.device);
  message.set_free_bytes(room.free.device);
  message.set_total_host_bytes(room.total.host);
  message.set_free_host_bytes(room.free.host);
  return message;
}

// For a Room or a ShardInfo.
Room RoomOf(const auto& message, bool on_gpu) {
  const auto sane = [](int64_t bytes) { return std::clamp<int64_t>(bytes, 0, int64_t{1} << 46); };
  return {on_gpu,
          {sane(message.total_bytes()), sane(message.total_host_bytes())},
          {sane(message.free_bytes()), sane(message.free_host_bytes())}};
}

}  // namespace embedshard::wire
