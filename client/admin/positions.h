// How far writers have come on each shard.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>

#include "embedshard/v1/checkpoint.pb.h"

namespace embedshard::client {

using Positions = std::map<std::pair<uint64_t, int>, int64_t>;  // By writer and first rank.

// Raises `furthest` to the positions in replies that have all succeeded, and returns whether it has
// risen. Numbers start at 1.
bool Advance(const auto& replies, Positions& furthest) {
  bool advanced = false;
  for (const auto& reply : replies) {
    for (const v1::Position& position : reply->positions()) {
      int64_t& number =
          furthest.try_emplace({position.writer(), position.first_rank()}, 1).first->second;
      advanced |= position.number() > number;
      number = std::max(number, position.number());
    }
  }
  return advanced;
}

inline void Encode(const Positions& positions,
                   google::protobuf::RepeatedPtrField<v1::Position>& messages) {
  for (const auto& [group, number] : positions) {
    v1::Position& position = *messages.Add();
    position.set_writer(group.first);
    position.set_first_rank(group.second);
    position.set_number(number);
  }
}

}  // namespace embedshard::client
