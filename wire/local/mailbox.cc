#include "wire/local/mailbox.h"

#include <string>
#include <tuple>
#include <utility>

#include "wire/local/sharing_socket.h"

namespace embedshard::wire {

bool Mailbox::Send(const v1::Letter& letter) const {
  const size_t size = letter.ByteSizeLong();
  Packet packet;
  absl::StatusOr<kernels::Buffer> own = kernels::Buffer();
  if (size > memory.size()) {
    absl::StatusOr<Descriptor> larger = NewSealedMemory(size);
    if (!larger.ok()) return false;
    packet.memory = *std::move(larger);
    own = MapSealedMemory(packet.memory, size);
    if (!own.ok()) return false;
  }
  std::ignore =
      letter.SerializeWithCachedSizesToArray((packet.memory ? *own : memory).data<uint8_t>());
  v1::Knock knock;
  knock.set_key(1);  // An empty packet would mean the end.
  knock.set_size(static_cast<int64_t>(size));
  packet.message = knock.SerializeAsString();
  return SendPacket(socket, packet);
}

std::optional<v1::Letter> Mailbox::Receive(int64_t most_bytes) const {
  const std::optional<Packet> packet = ReceivePacket(socket);
  v1::Knock knock;
  if (!packet || !knock.ParseFromString(packet->message) || knock.size() < 0 ||
      knock.size() > most_bytes) {
    return std::nullopt;
  }
  const auto size = static_cast<size_t>(knock.size());
  absl::StatusOr<kernels::Buffer> own = kernels::Buffer();
  if (size > memory.size()) own = MapSealedMemory(packet->memory, size);
  if (!own.ok()) return std::nullopt;
  // The other end could change the bytes while they are being parsed.
  const std::string copy((size > memory.size() ? *own : memory).data<char>(), size);
  v1::Letter letter;
  if (!letter.ParseFromString(copy)) return std::nullopt;
  return letter;
}

}  // namespace embedshard::wire
