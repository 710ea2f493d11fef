#include "wire/local/sharing_socket.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_format.h"

namespace embedshard::wire {
namespace {

constexpr size_t kLongestPacket = 256;
constexpr timeval kPatience{.tv_sec = 10};

struct Address {
  explicit Address(const std::string& name)
      : size(offsetof(sockaddr_un, sun_path) + 1 +
             name.copy(value.sun_path + 1, sizeof(value.sun_path) - 1)) {}
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&value); }

  sockaddr_un value{.sun_family = AF_UNIX};
  socklen_t size;
};

// A packet's bytes, with room for one descriptor.
struct Parcel {
  Parcel(char* data, size_t size) : bytes{data, size} {}

  iovec bytes;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &bytes,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

Descriptor NewSocket() { return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)); }

Descriptor IfTrusted(Descriptor socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  const bool trusted =
      getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
      (peer.uid == geteuid() || peer.uid == 0) &&
      setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &kPatience, sizeof(kPatience)) == 0;
  return trusted ? std::move(socket) : Descriptor();
}

absl::Status Refused(size_t bytes) {
  return absl::ResourceExhaustedError(
      absl::StrFormat("want %d bytes of shared memory: %s", bytes, std::strerror(errno)));
}

}  // namespace

Descriptor ListenForSharing(const std::string& name) {
  Descriptor socket = NewSocket();
  const Address address(name);
  const bool listening =
      bind(socket.get(), address.get(), address.size) == 0 && listen(socket.get(), SOMAXCONN) == 0;
  return listening ? std::move(socket) : Descriptor();
}

Descriptor AcceptSharing(const Descriptor& listener) {
  return IfTrusted(Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)));
}

Descriptor ConnectForSharing(const std::string& name) {
  Descriptor socket = NewSocket();
  const Address address(name);
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof(kPatience));
  if (connect(socket.get(), address.get(), address.size) != 0) return Descriptor();
  return IfTrusted(std::move(socket));
}

bool SendPacket(const Descriptor& socket, const Packet& packet) {
  Parcel parcel(const_cast<char*>(packet.message.data()), packet.message.size());
  if (packet.memory) {
    cmsghdr& rights = *CMSG_FIRSTHDR(&parcel.header);
    rights.cmsg_len = CMSG_LEN(sizeof(int));
    rights.cmsg_level = SOL_SOCKET;
    rights.cmsg_type = SCM_RIGHTS;
    const int number = packet.memory.get();
    std::memcpy(CMSG_DATA(&rights), &number, sizeof(number));
  } else {
    parcel.header.msg_controllen = 0;
  }
  return sendmsg(socket.get(), &parcel.header, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0;
}

std::optional<Packet> ReceivePacket(const Descriptor& socket) {
  Packet packet{std::string(kLongestPacket, '\0'), Descriptor()};
  Parcel parcel(packet.message.data(), packet.message.size());
  const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(socket.get(), &parcel.header, MSG_CMSG_CLOEXEC));
  if (size < 0) return std::nullopt;
  const cmsghdr* const rights = CMSG_FIRSTHDR(&parcel.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len >= CMSG_LEN(sizeof(int))) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
    packet.memory = Descriptor(number);
  }
  if (size == 0) return std::nullopt;
  packet.message.resize(size);
  return packet;
}

absl::StatusOr<Descriptor> NewSealedMemory(size_t bytes) {
  Descriptor memory(memfd_create("embedshard", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // Allocating now turns a lack of memory into an error, and not into a fault later.
  if (!memory || fallocate(memory.get(), 0, 0, static_cast<off_t>(bytes)) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return Refused(bytes);
  }
  return memory;
}

absl::StatusOr<kernels::Buffer> MapSealedMemory(const Descriptor& memory, size_t bytes) {
  struct stat status{};
  if (fstat(memory.get(), &status) != 0 || static_cast<size_t>(status.st_size) < bytes) {
    return Refused(bytes);
  }
  void* const data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, memory.get(), 0);
  if (data == MAP_FAILED) return Refused(bytes);
  return kernels::Buffer(data, bytes, [bytes](void* mapped) { munmap(mapped, bytes); });
}

}  // namespace embedshard::wire
