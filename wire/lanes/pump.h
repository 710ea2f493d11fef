// Moves a share of a payload between a lane and the payload's memory. Host memory is used where it
// lies. A GPU's goes in pieces through pinned memory, each copied while another is in the socket;
// that memory belongs to the call of these functions, not to the lane.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "wire/lanes/frames.h"
#include "wire/lanes/socket.h"
#include "wire/payload.h"

namespace embedshard::wire {

// Is called when the socket is not ready. It may wait a little, and says whether to try again.
using Linger = absl::FunctionRef<bool()>;

// Each gives false if some of the share is left, and leaves no copy under way. The first also
// flushes the socket.
absl::StatusOr<bool> SendShare(const Payload& payload, Pools& pools, Share& share,
                               LaneSocket& socket, Linger linger);
// It throws the bytes away if the payload has no memory.
absl::StatusOr<bool> ReceiveShare(LaneSocket& socket, Share& share, const Payload& payload,
                                  Pools& pools, Linger linger);

}  // namespace embedshard::wire
