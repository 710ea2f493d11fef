#include "server/local/mailboxes.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <atomic>
#include <chrono>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "wire/frame.h"
#include "wire/local/mailbox.h"
#include "wire/local/sharing_socket.h"
#include "wire/spin.h"

namespace embedshard::server {
namespace {

// How long the thread stays awake after a call. With a small model, the step's next comes by then.
constexpr std::chrono::milliseconds kLongestSpin(2);

}  // namespace

struct Mailboxes::Client {
  void Answer(const absl::Status& status, std::string message, const wire::HostBytes& payload) {
    if (!payload.bytes.empty()) {
      wire::AppendPayloadHeader(std::ssize(payload.bytes), message);
      message += payload.bytes;
    }
    v1::Letter letter;
    letter.set_code(status.raw_code());
    letter.set_content(status.ok() ? std::move(message) : std::string(status.message()));
    busy = false;
    if (!mailbox.Send(letter)) shutdown(mailbox.socket.get(), SHUT_RDWR);
  }

  wire::Mailbox mailbox;
  std::atomic<bool> busy = false;
  std::atomic<bool> gone = false;
};

Mailboxes::Mailboxes(uint64_t key, int64_t most_clients)
    : key_(key),
      most_clients_(most_clients),
      name_(absl::StrFormat("embedshard-%016x", NewRandomName())),
      listener_(wire::ListenForSharing(name_)),
      stop_(eventfd(0, EFD_CLOEXEC)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)) {}

absl::StatusOr<std::unique_ptr<Mailboxes>> Mailboxes::Listen(uint64_t key, int64_t most_clients) {
  std::unique_ptr<Mailboxes> mailboxes(new Mailboxes(key, most_clients));
  if (!mailboxes->Watch(mailboxes->listener_) || !mailboxes->Watch(mailboxes->stop_)) {
    return absl::UnavailableError("cannot open a Unix socket for --share_memory");
  }
  return mailboxes;
}

Mailboxes::~Mailboxes() { eventfd_write(stop_.get(), 1); }

void Mailboxes::Start(std::shared_ptr<wire::Door> door) {
  door_ = std::move(door);
  thread_ = std::jthread([this] { Serve(); });
}

bool Mailboxes::Watch(const Descriptor& descriptor) const {
  epoll_event event{.events = EPOLLIN, .data = {.fd = descriptor.get()}};
  return epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor.get(), &event) == 0;
}

void Mailboxes::Serve() {
  bool called = false;
  while (true) {
    epoll_event event{};
    const auto next = [&](int ms) { return epoll_wait(epoll_.get(), &event, 1, ms) == 1; };
    const bool soon =
        std::exchange(called, false) && wire::Spin(kLongestSpin, [&] { return next(0); });
    if (!soon && !next(-1)) continue;
    const int socket = event.data.fd;
    if (socket == stop_.get()) return;
    if (socket == listener_.get()) {
      auto client = std::make_shared<Client>(wire::Mailbox{wire::AcceptSharing(listener_)});
      if (std::ssize(clients_) < most_clients_ && Watch(client->mailbox.socket)) {
        clients_[client->mailbox.socket.get()] = client;
      }
      continue;
    }
    const std::shared_ptr<Client> client = clients_.at(socket);
    called = client->mailbox.memory.size() > 0;
    if (called ? Carry(client) : Greet(*client)) continue;
    called = false;
    client->gone = true;
    // A call that is under way keeps the socket, whose number must not be used again before it
    // ends.
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
    shutdown(socket, SHUT_RDWR);
    clients_.erase(socket);
  }
}

bool Mailboxes::Greet(Client& client) const {
  const std::optional<wire::Packet> packet = wire::ReceivePacket(client.mailbox.socket);
  v1::Knock knock;
  if (!packet || !knock.ParseFromString(packet->message) || knock.key() != key_) return false;
  absl::StatusOr<Descriptor> memory = wire::NewSealedMemory(wire::kMailboxBytes);
  if (!memory.ok()) return false;
  absl::StatusOr<kernels::Buffer> mapped = wire::MapSealedMemory(*memory, wire::kMailboxBytes);
  if (!mapped.ok()) return false;
  client.mailbox.memory = *std::move(mapped);
  knock.set_size(wire::kMailboxBytes);
  return wire::SendPacket(client.mailbox.socket, {knock.SerializeAsString(), *std::move(memory)});
}

bool Mailboxes::Carry(const std::shared_ptr<Client>& client) {
  std::optional<v1::Letter> letter = client->mailbox.Receive(wire::kMailboxBytes);
  if (!letter || client->busy.exchange(true)) return false;
  door_->Enter({.path = letter->path(),
                .authorization = letter->authorization(),
                .message = std::move(*letter->mutable_content()),
                .cancelled = [client] { return client->gone.load(); },
                .finish = std::bind_front(&Client::Answer, client),
                .from_other_process = true});
  return true;
}

}  // namespace embedshard::server
