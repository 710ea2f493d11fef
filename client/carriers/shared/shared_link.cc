#include "client/carriers/shared/shared_link.h"

#include <poll.h>
#include <sys/socket.h>

#include <cstdlib>
#include <string_view>
#include <utility>

#include "base/status_macros.h"
#include "embedshard/v1/sharing.pb.h"
#include "wire/local/sharing_socket.h"

namespace embedshard::client {
namespace {

// After a refusal, payloads go over the network for this long.
constexpr std::chrono::seconds kPauseAfterRefusal(10);

// The variable makes the shard's GPU count as another, for drivers that cannot share memory.
bool MayShareGpuMemory() {
  const char* const value = std::getenv("EMBEDSHARD_SHARE_GPU_MEMORY");
  return value == nullptr || std::string_view(value) != "0";
}

std::unique_ptr<wire::Mailbox> OpenMailbox(const SharingOffer& offer) {
  auto mailbox = std::make_unique<wire::Mailbox>(wire::ConnectForSharing(offer.mailbox_socket));
  v1::Knock knock;
  knock.set_key(offer.local_key);
  if (!wire::SendPacket(mailbox->socket, {knock.SerializeAsString(), Descriptor()})) return nullptr;
  const std::optional<wire::Packet> packet = wire::ReceivePacket(mailbox->socket);
  if (!packet || !knock.ParseFromString(packet->message)) return nullptr;
  absl::StatusOr<kernels::Buffer> memory = wire::MapSealedMemory(packet->memory, knock.size());
  if (!memory.ok()) return nullptr;
  mailbox->memory = *std::move(memory);
  return mailbox;
}

}  // namespace

class SharedLink::Socket : public std::enable_shared_from_this<Socket> {
 public:
  explicit Socket(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  bool alive() const {
    pollfd polled{descriptor_.get(), POLLRDHUP};
    return poll(&polled, 1, 0) <= 0;
  }

  // Host memory is pinned for `gpu`, unless that is null. One thread at a time may call this.
  absl::Status Allocate(int64_t bytes, kernels::Sharing* gpu, bool on_gpu, kernels::Block& block) {
    v1::BufferRequest request;
    request.set_allocate(bytes);
    request.set_on_gpu(on_gpu);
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
    ES_ASSIGN_OR_RETURN(*mapped, on_gpu ? gpu->Accept(grant.size(), packet->memory.get())
                                        : wire::MapSealedMemory(packet->memory, grant.size()));
    if (gpu != nullptr && !on_gpu) {
      ES_ASSIGN_OR_RETURN(*mapped, gpu->Pin(std::move(*mapped)));
    }
    block.buffer = {mapped->data(), mapped->size(), [mapped, release](void* /*data*/) {}};
    block.on_host = !on_gpu;
    block.shared_name = grant.buffer();
    return absl::OkStatus();
  }

 private:
  bool Send(const v1::BufferRequest& request) const {
    return wire::SendPacket(descriptor_, {request.SerializeAsString(), Descriptor()});
  }

  const Descriptor descriptor_;
};

SharedLink::SharedLink(std::shared_ptr<Socket> socket, SharingOffer offer)
    : socket_(std::move(socket)),
      offer_(std::move(offer)),
      shares_gpu_memory_(MayShareGpuMemory()) {}

std::shared_ptr<SharedLink> SharedLink::Connect(const SharingOffer& offer) {
  Descriptor descriptor =
      offer.socket.empty() ? Descriptor() : wire::ConnectForSharing(offer.socket);
  if (!descriptor) return nullptr;
  return std::shared_ptr<SharedLink>(
      new SharedLink(std::make_shared<Socket>(std::move(descriptor)), offer));
}

bool SharedLink::alive() const { return socket_->alive(); }

void SharedLink::Trim() {
  const MutexLock lock(mutex_);
  pools_.clear();
  mailboxes_.clear();
}

bool SharedLink::SameDevice(kernels::Backend& backend) const {
  if (backend.is_host()) return offer_.gpu_uuid.empty();
  return shares_gpu_memory_ && backend.sharing() != nullptr &&
         backend.sharing()->uuid() == offer_.gpu_uuid;
}

kernels::Loan SharedLink::Borrow(kernels::Backend& backend, int64_t bytes) {
  const bool on_gpu = !backend.is_host() && SameDevice(backend);
  const MutexLock lock(mutex_);
  if (Clock::now() < refused_) return nullptr;
  const auto allocate = [socket = socket_, gpu = backend.sharing(), on_gpu](int64_t size,
                                                                            auto& block) {
    return socket->Allocate(size, gpu, on_gpu, block);
  };
  absl::StatusOr<kernels::Loan> loan =
      pools_.try_emplace(&backend, allocate).first->second.Borrow(bytes);
  if (!loan.ok()) refused_ = Clock::now() + kPauseAfterRefusal;
  return loan.value_or(nullptr);
}

std::unique_ptr<wire::Mailbox> SharedLink::TakeMailbox() {
  const MutexLock lock(mutex_);
  std::unique_ptr<wire::Mailbox> mailbox;
  if (!mailboxes_.empty()) {
    mailbox = std::move(mailboxes_.back());
    mailboxes_.pop_back();
  } else if (!offer_.mailbox_socket.empty() && Clock::now() >= mailbox_refused_) {
    mailbox = OpenMailbox(offer_);
    if (mailbox == nullptr) mailbox_refused_ = Clock::now() + kPauseAfterRefusal;
  }
  return mailbox;
}

void SharedLink::ReturnMailbox(std::unique_ptr<wire::Mailbox> mailbox) {
  const MutexLock lock(mutex_);
  mailboxes_.push_back(std::move(mailbox));
}

}  // namespace embedshard::client
