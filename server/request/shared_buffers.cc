#include "server/request/shared_buffers.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/log/log.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "embedshard/v1/sharing.pb.h"
#include "wire/local/sharing_socket.h"

namespace embedshard::server {

SharedBuffers::SharedBuffers(kernels::Backend& backend, int64_t most_bytes, int64_t most_clients)
    : backend_(backend),
      most_bytes_(most_bytes),
      most_clients_(most_clients),
      name_(absl::StrFormat("embedshard-%016x", NewRandomName())),
      listener_(wire::ListenForSharing(name_)),
      stop_(eventfd(0, EFD_CLOEXEC)) {}

absl::StatusOr<std::unique_ptr<SharedBuffers>> SharedBuffers::Start(kernels::Backend& backend,
                                                                    int64_t most_bytes,
                                                                    int64_t most_clients) {
  std::unique_ptr<SharedBuffers> buffers(new SharedBuffers(backend, most_bytes, most_clients));
  if (!buffers->listener_ || !buffers->stop_) {
    return absl::UnavailableError("cannot open a Unix socket for --share_memory");
  }
  buffers->thread_ = std::jthread([raw = buffers.get()] { raw->Serve(); });
  return buffers;
}

SharedBuffers::~SharedBuffers() { eventfd_write(stop_.get(), 1); }

kernels::Loan SharedBuffers::Find(uint64_t name) const {
  const MutexLock lock(mutex_);
  const auto found = buffers_.find(name);
  return found == buffers_.end() ? nullptr : found->second.buffer;
}

void SharedBuffers::Serve() {
  std::vector<Descriptor> clients;
  while (true) {
    std::vector<pollfd> polled = {{stop_.get(), POLLIN}, {listener_.get(), POLLIN}};
    for (const Descriptor& client : clients) polled.push_back({client.get(), POLLIN});
    if (poll(polled.data(), polled.size(), -1) < 0) continue;
    if (polled[0].revents != 0) return;
    for (size_t i = 0; i < clients.size(); ++i) {
      if (polled[i + 2].revents == 0 || Answer(clients[i])) continue;
      Release(clients[i].get(), 0);
      clients[i] = Descriptor();
    }
    if (polled[1].revents != 0) {
      Descriptor client = wire::AcceptSharing(listener_);
      if (std::ssize(clients) < most_clients_) clients.push_back(std::move(client));
    }
    std::erase_if(clients, [](const Descriptor& client) { return !client; });
  }
}

bool SharedBuffers::Answer(const Descriptor& client) {
  const std::optional<wire::Packet> packet = wire::ReceivePacket(client);
  v1::BufferRequest request;
  if (!packet || !request.ParseFromString(packet->message)) return false;
  if (request.has_release()) {
    if (request.release() != 0) Release(client.get(), request.release());
    return true;
  }

  wire::Packet reply;
  v1::BufferGrant grant;
  absl::StatusOr<kernels::Loan> buffer =
      Allocate(request.allocate(), request.on_gpu(), reply.memory);
  if (buffer.ok()) {
    grant.set_buffer((*buffer)->shared_name);
    const MutexLock lock(mutex_);
    buffers_[grant.buffer()] = {client.get(), *buffer};
  } else {
    Log(Level::kWarning, "refused a shared buffer", buffer.status());
    reply.memory = Descriptor();
  }
  grant.set_size(buffer.ok() ? (*buffer)->size() : 1);  // An empty packet would mean the end.
  reply.message = grant.SerializeAsString();
  return wire::SendPacket(client, reply);
}

absl::StatusOr<kernels::Loan> SharedBuffers::Allocate(int64_t bytes, bool on_gpu,
                                                      Descriptor& memory) {
  kernels::Sharing* const gpu = backend_.sharing();
  if (bytes <= 0 || (on_gpu && gpu == nullptr)) {
    return absl::InvalidArgumentError("want some bytes, on a device that the shard has");
  }
  if (bytes > most_bytes_ - *bytes_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%d bytes are shared, and %d more would pass --max_shared_bytes", bytes_->load(), bytes));
  }
  constexpr auto kGranule = static_cast<int64_t>(kernels::kSharedGranule);
  bytes = (bytes + kGranule - 1) / kGranule * kGranule;
  auto block = std::make_unique<kernels::Block>();
  block->on_host = !on_gpu;
  block->shared_name = NewRandomName();
  if (on_gpu) {
    int number = -1;
    ES_ASSIGN_OR_RETURN(block->buffer, gpu->Offer(bytes, number));
    memory = Descriptor(number);
  } else {
    ES_ASSIGN_OR_RETURN(memory, wire::NewSealedMemory(bytes));
    ES_ASSIGN_OR_RETURN(block->buffer, wire::MapSealedMemory(memory, bytes));
    if (gpu != nullptr) {
      ES_ASSIGN_OR_RETURN(block->buffer, gpu->Pin(std::move(block->buffer)));
    }
  }
  *bytes_ += bytes;
  return kernels::Loan(block.release(), [total = bytes_, bytes](const kernels::Block* freed) {
    delete freed;
    *total -= bytes;
  });
}

void SharedBuffers::Release(int client, uint64_t name) {
  std::vector<kernels::Loan> freed;  // After the lock is released.
  const MutexLock lock(mutex_);
  std::erase_if(buffers_, [&](const auto& entry) {
    if (entry.second.client != client || (name != 0 && entry.first != name)) return false;
    freed.push_back(entry.second.buffer);
    return true;
  });
}

}  // namespace embedshard::server
