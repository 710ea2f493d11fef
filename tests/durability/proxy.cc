#include "tests/durability/proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <stdexcept>
#include <vector>

namespace embedshard {
namespace {

constexpr int kPollMs = 2;

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

// Closing it then sends a reset.
void MakeAbrupt(const Descriptor& socket) {
  const int on = 1;
  const linger none{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &none, sizeof(none));
}

}  // namespace

Proxy::Proxy(const std::string& target)
    : target_port_(std::stoi(target.substr(target.rfind(':') + 1))),
      listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  sockaddr_in own = Loopback(0);
  socklen_t size = sizeof(own);
  auto* const name = reinterpret_cast<sockaddr*>(&own);
  if (bind(listener_.get(), name, size) != 0 || listen(listener_.get(), SOMAXCONN) != 0 ||
      getsockname(listener_.get(), name, &size) != 0) {
    throw std::runtime_error("the proxy cannot listen");
  }
  address_ = "127.0.0.1:" + std::to_string(ntohs(own.sin_port));
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

void Proxy::Accept() {
  while (Descriptor client{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    Descriptor server(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    MakeAbrupt(client);
    MakeAbrupt(server);
    const sockaddr_in target = Loopback(target_port_);
    if (connect(server.get(), reinterpret_cast<const sockaddr*>(&target), sizeof(target)) == 0) {
      links_.push_back({std::move(client), std::move(server)});
    }
  }
}

bool Proxy::Move(Link& link, bool requests, Mode mode) {
  std::string& held = requests ? link.requests : link.replies;
  std::array<char, 1 << 16> block;
  const ssize_t got =
      recv((requests ? link.client : link.server).get(), block.data(), block.size(), MSG_DONTWAIT);
  const bool open = got > 0 || (got < 0 && errno == EAGAIN);
  if (got > 0) held.append(block.data(), got);
  if (held.empty()) return open;

  const bool delay = mode == (requests ? Mode::kDelayRequests : Mode::kDelayReplies);
  const bool drop = mode == (requests ? Mode::kDropRequests : Mode::kDropReplies);
  const bool reset = mode == Mode::kReset;
  if (delay || drop || reset) ++hits_;
  if (drop) {
    held.clear();
    link.lossy = true;
  }
  if (delay || drop) return open;
  const ssize_t sent = send((requests ? link.server : link.client).get(), held.data(),
                            reset ? held.size() / 2 : held.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) held.erase(0, sent);
  return open && !reset;
}

void Proxy::Run(const std::stop_token& stop) {
  for (Mode earlier = Mode::kPass; !stop.stop_requested();) {
    std::vector<pollfd> sockets = {{listener_.get(), POLLIN}};
    for (const Link& link : links_) {
      sockets.push_back({link.client.get(), POLLIN});
      sockets.push_back({link.server.get(), POLLIN});
    }
    poll(sockets.data(), sockets.size(), kPollMs);
    Accept();
    const Mode mode = mode_;
    links_.remove_if([&](Link& link) {
      return (link.lossy && mode != earlier) || !Move(link, /*requests=*/true, mode) ||
             !Move(link, /*requests=*/false, mode);
    });
    earlier = mode;
  }
}

}  // namespace embedshard
