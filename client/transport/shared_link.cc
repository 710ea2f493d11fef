#include "client/transport/shared_link.h"

#include <poll.h>
#include <sys/socket.h>

#include <utility>

#include "base/status_macros.h"
#include "embedshard/v1/sharing.pb.h"
#include "wire/sharing_socket.h"

namespace embedshard::client {
namespace {

// After a refusal, payloads go over the network for this long.
constexpr std::chrono::seconds kPauseAfterRefusal(10);

}  // namespace

class SharedLink::Socket : public std::enable_shared_from_this<Socket> {
 public:
  explicit Socket(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  bool alive() const {
    pollfd polled{descriptor_.get(), POLLRDHUP};
    return poll(&polled, 1, 0) <= 0;
  }

  // `gpu` is null for host memory. One thread at a time may call this.
  absl::Status Allocate(int64_t bytes, kernels::Sharing* gpu, kernels::Block& block) {
    v1::BufferRequest request;
    request.set_allocate(bytes);
    request.set_on_gpu(gpu != nullptr);
    const std::optional<wire::Packet> packet =
        Send(request) ? wire::ReceivePacket(descriptor_) : std::nullopt;
    v1::BufferGrant grant;
    if (!packet || !grant.ParseFromString(packet->message)) {
      shutdown(descriptor_.get(), SHUT_RDWR);  // A late answer would pass for the next one.
      return absl::UnavailableError("the shard has gone");
    }
    if (grant.buffer() == 0 || grant.size() < bytes) return absl::ResourceExhaustedError("refused");

    const auto mapped = std::make_shared<kernels::Buffer>();
    std::shared_ptr<void> release(nullptr, [self = shared_from_this(), grant](void* /*none*/) {
      v1::BufferRequest giving_back;
      giving_back.set_release(grant.buffer());
      self->Send(giving_back);
    });
    ES_ASSIGN_OR_RETURN(*mapped, gpu != nullptr
                                     ? gpu->Accept(grant.size(), packet->memory.get())
                                     : wire::MapSealedMemory(packet->memory, grant.size()));
    block.buffer = {mapped->data(), mapped->size(), [mapped, release](void* /*data*/) {}};
    block.on_host = gpu == nullptr;
    block.shared_name = grant.buffer();
    return absl::OkStatus();
  }

 private:
  bool Send(const v1::BufferRequest& request) const {
    return wire::SendPacket(descriptor_, {request.SerializeAsString(), Descriptor()});
  }

  const Descriptor descriptor_;
};

std::shared_ptr<SharedLink> SharedLink::Connect(const std::string& socket,
                                                const std::string& gpu_uuid) {
  Descriptor descriptor = socket.empty() ? Descriptor() : wire::ConnectForSharing(socket);
  if (!descriptor) return nullptr;
  return std::shared_ptr<SharedLink>(
      new SharedLink(std::make_shared<Socket>(std::move(descriptor)), gpu_uuid));
}

bool SharedLink::alive() const { return socket_->alive(); }

void SharedLink::Trim() {
  const MutexLock lock(mutex_);
  pools_.clear();
}

bool SharedLink::SameDevice(kernels::Backend& backend) const {
  if (backend.is_host()) return gpu_uuid_.empty();
  return backend.sharing() != nullptr && backend.sharing()->uuid() == gpu_uuid_;
}

kernels::Loan SharedLink::Borrow(kernels::Backend& backend, int64_t bytes) {
  if (!backend.is_host() && !SameDevice(backend)) return nullptr;
  const MutexLock lock(mutex_);
  if (Clock::now() < refused_) return nullptr;
  const auto allocate = [socket = socket_, gpu = backend.sharing()](int64_t size, auto& block) {
    return socket->Allocate(size, gpu, block);
  };
  absl::StatusOr<kernels::Loan> loan =
      pools_.try_emplace(&backend, allocate).first->second.Borrow(bytes);
  if (!loan.ok()) refused_ = Clock::now() + kPauseAfterRefusal;
  return loan.value_or(nullptr);
}

}  // namespace embedshard::client
