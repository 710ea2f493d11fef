#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "wire/door.h"

namespace embedshard::server {

// Gives mailboxes to clients on this host, as sharing.proto describes, and carries their calls. It
// has one thread.
class Mailboxes {
 public:
  // Clients wait until Start.
  static absl::StatusOr<std::unique_ptr<Mailboxes>> Listen(uint64_t key, int64_t most_clients);
  ~Mailboxes();

  const std::string& socket_name() const { return name_; }
  void Start(std::shared_ptr<wire::Door> door);

 private:
  struct Client;

  Mailboxes(uint64_t key, int64_t most_clients);

  bool Watch(const Descriptor& descriptor) const;
  void Serve();
  // These give false once the client has gone, or has broken the protocol.
  bool Greet(Client& client) const;
  bool Carry(const std::shared_ptr<Client>& client);

  const uint64_t key_;
  const int64_t most_clients_;
  const std::string name_;
  const Descriptor listener_;
  const Descriptor stop_;
  const Descriptor epoll_;
  std::shared_ptr<wire::Door> door_;
  std::map<int, std::shared_ptr<Client>> clients_;  // By socket. Only the thread uses it.
  std::jthread thread_;
};

}  // namespace embedshard::server
