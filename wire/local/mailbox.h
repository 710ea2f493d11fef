// What both ends of a mailbox do. sharing.proto describes it.
#pragma once

#include <cstdint>
#include <optional>

#include "base/descriptor.h"
#include "embedshard/v1/sharing.pb.h"
#include "kernels/buffer.h"

namespace embedshard::wire {

// Holds a message of a few thousand features, with a payload too small for a shared buffer.
inline constexpr int64_t kMailboxBytes = int64_t{256} << 10;

struct Mailbox {
  // False if the other end has gone, or there is no memory for a letter that does not fit.
  bool Send(const v1::Letter& letter) const;
  // For when the socket can be read. Nothing if the other end has gone or has broken the protocol,
  // which it does by a letter of more than `most_bytes`.
  std::optional<v1::Letter> Receive(int64_t most_bytes) const;

  Descriptor socket;
  kernels::Buffer memory;
};

}  // namespace embedshard::wire
