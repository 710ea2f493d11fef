// The socket that sharing.proto describes, and the memory that crosses it.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "kernels/buffer.h"

namespace embedshard::wire {

// Each gives no descriptor on a failure, or if the other end is neither this user nor root.
Descriptor ListenForSharing(const std::string& name);
Descriptor AcceptSharing(const Descriptor& listener);
Descriptor ConnectForSharing(const std::string& name);

struct Packet {
  std::string message;
  Descriptor memory;
};

// Sending never waits. Receiving waits some seconds, and gives nothing once the socket is closed.
bool SendPacket(const Descriptor& socket, const Packet& packet);
std::optional<Packet> ReceivePacket(const Descriptor& socket);

// A memfd of zeros that nobody can shrink, which would make its readers fault.
absl::StatusOr<Descriptor> NewSealedMemory(size_t bytes);
absl::StatusOr<kernels::Buffer> MapSealedMemory(const Descriptor& memory, size_t bytes);

}  // namespace embedshard::wire
