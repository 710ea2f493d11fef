#include "server/grpc/acceptor.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <cerrno>
#include <chrono>
#include <cstring>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/log/log.h"

namespace embedshard::server {
namespace {

constexpr int kOn = 1;
constexpr int kRecountMs = 1000;
constexpr std::chrono::seconds kLongestSilence(20);
constexpr std::chrono::minutes kWarningInterval(1);

in_port_t& PortOf(sockaddr* address) {
  return address->sa_family == AF_INET6 ? reinterpret_cast<sockaddr_in6*>(address)->sin6_port
                                        : reinterpret_cast<sockaddr_in*>(address)->sin_port;
}

ino_t InodeOf(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

Acceptor::Acceptor(int64_t limit, prometheus::Registry& registry)
    : limit_(limit),
      open_gauge_(prometheus::BuildGauge()
                      .Name("embedshard_connections")
                      .Help("Clients' connections that are open.")
                      .Register(registry)
                      .Add({})),
      refused_(prometheus::BuildCounter()
                   .Name("embedshard_refused_connections_total")
                   .Help("Connections closed at once because too many were open.")
                   .Register(registry)
                   .Add({})),
      stop_(eventfd(0, EFD_CLOEXEC)) {}

Acceptor::~Acceptor() { eventfd_write(stop_.get(), 1); }

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Listen(const std::string& address,
                                                           int64_t limit,
                                                           prometheus::Registry& registry) {
  const auto failure = [&](const char* cause) {
    return absl::UnavailableError(absl::StrFormat(
        "cannot listen on %s: %s; is the port in use, or the host not this machine?", address,
        cause));
  };
  const size_t colon = address.rfind(':');
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.substr(0, colon), "["), "]"));
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), address.c_str() + colon + 1, &hints, &found)) {
    return failure(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  // A name such as localhost may have an address of each family, of which one may be turned off.
  std::unique_ptr<Acceptor> acceptor(new Acceptor(limit, registry));
  std::map<int, bool> families;
  for (addrinfo* at = found; at != nullptr; at = at->ai_next) {
    if (families[at->ai_family]) continue;
    if (acceptor->port_ != 0) PortOf(at->ai_addr) = htons(acceptor->port_);
    Descriptor listener(socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (listener) setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &kOn, sizeof(kOn));
    if (!listener || bind(listener.get(), at->ai_addr, at->ai_addrlen) != 0 ||
        listen(listener.get(), SOMAXCONN) != 0) {
      if (errno == EADDRINUSE) return failure(std::strerror(errno));
      continue;
    }
    getsockname(listener.get(), at->ai_addr, &at->ai_addrlen);
    acceptor->port_ = ntohs(PortOf(at->ai_addr));
    acceptor->listeners_.push_back(std::move(listener));
    families[at->ai_family] = true;
  }
  if (acceptor->listeners_.empty()) return failure(std::strerror(errno));
  return acceptor;
}

void Acceptor::Start(Take take) {
  thread_ = std::jthread([this, take = std::move(take)] { Serve(take); });
}

void Acceptor::ForgetClosed() {
  std::erase_if(open_, [](const auto& entry) { return InodeOf(entry.first) != entry.second; });
}

void Acceptor::Accept(int listener) {
  Descriptor connection(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection) {
    // With no descriptor to spare, the listener would stay ready and the loop would spin.
    pollfd stop{stop_.get(), POLLIN};
    if (errno == EMFILE || errno == ENFILE) poll(&stop, 1, kRecountMs / 10);
    return;
  }
  if (std::ssize(open_) >= limit_) ForgetClosed();
  if (std::ssize(open_) < limit_) {
    setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &kOn, sizeof(kOn));
    open_[connection.get()] = InodeOf(connection.get());
    silent_.push_back({listener, std::move(connection)});
    return;
  }
  refused_.Increment();
  if (Clock::now() < next_warning_) return;
  next_warning_ = Clock::now() + kWarningInterval;
  // The client sees only a closed socket.
  Log(Level::kWarning,
      absl::StrFormat("refusing connections: %d are open (--max_connections)", limit_));
}

void Acceptor::Serve(const Take& take) {
  while (true) {
    std::vector<pollfd> polled;
    for (const Silent& silent : silent_) polled.push_back({silent.connection.get(), POLLIN});
    for (const Descriptor& listener : listeners_) polled.push_back({listener.get(), POLLIN});
    polled.push_back({stop_.get(), POLLIN});
    const int ready = poll(polled.data(), polled.size(), kRecountMs);
    if (polled.back().revents != 0) return;
    auto next = polled.begin();
    const Clock::time_point oldest = Clock::now() - kLongestSilence;
    for (Silent& silent : silent_) {
      if ((next++)->revents == 0 && silent.accepted > oldest) continue;
      Descriptor connection = std::move(silent.connection);
      if (char first = 0; recv(connection.get(), &first, 1, MSG_PEEK) == 1) {
        take(silent.listener, std::move(connection), first);
      }
    }
    std::erase_if(silent_, [](const Silent& silent) { return !silent.connection; });
    for (const Descriptor& listener : listeners_) {
      if ((next++)->revents != 0) Accept(listener.get());
    }
    if (ready == 0) ForgetClosed();
    open_gauge_.Set(static_cast<double>(open_.size()));
  }
}

}  // namespace embedshard::server
