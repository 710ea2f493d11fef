#include "client/carriers/lanes/lane_pool.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "client/carriers/interruption.h"
#include "wire/lanes/frames.h"

namespace embedshard::client {
namespace {

using Lane = LanePool::Lane;

constexpr std::chrono::seconds kLongestOpening(5);  // For each of a name's addresses.
// After a failure, calls go by gRPC for this long. It doubles with each further one.
constexpr std::chrono::milliseconds kFirstPause(20);
constexpr int kMostDoublings = 11;
// A restart or a reset fails an attempt or two just before gRPC gets through. More are no chance.
constexpr int kFailuresToTell = 3;

// Something other than a shard has answered.
absl::Status NotAShard() {
  return absl::FailedPreconditionError("something else has answered, perhaps a proxy");
}

absl::Status Greet(LaneDialer& dialer, const std::string& host, wire::LaneSocket& socket) {
  const Clock::time_point deadline = Clock::now() + kLongestOpening;
  const auto until = [&](absl::FunctionRef<absl::StatusOr<bool>()> step) -> absl::Status {
    while (!dialer.stopping && Clock::now() < deadline) {
      ES_ASSIGN_OR_RETURN(const bool done, step());
      if (done) return absl::OkStatus();
      socket.Await(kInterruptionInterval);
    }
    return absl::DeadlineExceededError("nothing has answered");
  };
  // A socket that is still connecting takes no bytes, and one that has failed to says so then.
  ES_RETURN_IF_ERROR(socket.Queue(wire::kLaneGreeting));
  ES_RETURN_IF_ERROR(until([&] { return socket.Flush(); }));
  if (dialer.tls != nullptr) {
    const std::string& name = dialer.tls_server_name.empty() ? host : dialer.tls_server_name;
    ES_ASSIGN_OR_RETURN(wire::TlsSession session, dialer.tls->Connect(name));
    ES_RETURN_IF_ERROR(socket.BeginTls(std::move(session)));
    ES_RETURN_IF_ERROR(until([&] { return socket.Handshake(); }));
  }
  std::string answer;
  const absl::Status read =
      until([&] { return socket.ReadUpTo(wire::kLaneGreeting.size(), answer); });
  return wire::kLaneGreeting.starts_with(answer) ? read : NotAShard();
}

absl::StatusOr<std::unique_ptr<Lane>> Dial(LaneDialer& dialer, const HostPort& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    return absl::UnavailableError(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  absl::Status status;
  for (const addrinfo* at = found; at != nullptr && !absl::IsFailedPrecondition(status);
       at = at->ai_next) {
    auto lane = std::make_unique<Lane>(
        Descriptor(socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)));
    const int on = 1;
    setsockopt(lane->socket.descriptor(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    if (connect(lane->socket.descriptor(), at->ai_addr, at->ai_addrlen) != 0 &&
        errno != EINPROGRESS) {
      status = absl::UnavailableError(std::generic_category().message(errno));
      continue;
    }
    status = Greet(dialer, address.host, lane->socket);
    if (status.ok()) return lane;
  }
  return status;
}

// An idle lane has nothing to read, unless the shard has closed it.
void DropDead(std::vector<LanePool::Lease>& lanes) {
  std::vector<pollfd> polled;
  polled.reserve(lanes.size());
  for (const LanePool::Lease& lane : lanes) polled.push_back({lane->socket.descriptor(), POLLIN});
  if (!polled.empty()) poll(polled.data(), polled.size(), 0);
  const Clock::time_point oldest = Clock::now() - wire::kLaneLife;
  for (size_t i = 0; i < lanes.size(); ++i) {
    if (polled[i].revents != 0 || lanes[i]->opened < oldest) lanes[i] = nullptr;
  }
  std::erase(lanes, nullptr);
}

}  // namespace

void LanePool::Prepare(int count) {
  const MutexLock lock(mutex_);
  DropDead(idle_);
  if (failures_ > 0 && Clock::now() < try_again_) return;
  // After a failure, one finds out for all.
  const int wanted =
      std::min({count - static_cast<int>(idle_.size()), most_ - *open_, failures_ > 0 ? 1 : most_});
  for (; opening_ < wanted; ++opening_) {
    dialer_.threads.Post([self = shared_from_this()] { self->Open(); });
  }
}

void LanePool::Open() {
  absl::StatusOr<std::unique_ptr<Lane>> lane =
      dialer_.stopping ? absl::CancelledError() : Dial(dialer_, address_);
  const MutexLock lock(mutex_);
  --opening_;
  opened_.notify_all();
  if (lane.ok()) {
    ++*open_;
    idle_.emplace_back(lane->release(), [open = open_](const Lane* closed) {
      delete closed;
      --*open;
    });
    failures_ = 0;
    reached_ = false;
  } else if (Clock::now() >= try_again_) {  // Those that were opened together count as one.
    failure_ = lane.status();
    try_again_ = Clock::now() + kFirstPause * (1 << std::min(failures_++, kMostDoublings));
  }
}

std::vector<LanePool::Lease> LanePool::Take(int count, Clock::time_point deadline) {
  MutexLock lock(mutex_);
  opened_.wait_until(lock, deadline, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::ssize(idle_) >= count || opening_ == 0 || failures_ > 0;
  });
  // The same lanes each time, in the same places, so that their buffers stay warm and wide.
  const auto end = idle_.begin() + std::min<ptrdiff_t>(count, std::ssize(idle_));
  std::ranges::sort(idle_, {}, &Lane::opened);
  std::vector<Lease> taken(std::make_move_iterator(idle_.begin()), std::make_move_iterator(end));
  idle_.erase(idle_.begin(), end);
  return taken;
}

void LanePool::Return(Lease lane) {
  lane->socket.Rest();
  const MutexLock lock(mutex_);
  idle_.push_back(std::move(lane));
}

std::optional<std::string> LanePool::NoteReached() {
  const MutexLock lock(mutex_);
  if (failures_ == 0 || *open_ > 0) return std::nullopt;
  if (!std::exchange(reached_,
                     true)) {  // The shard may have only now come back, so try again at once.
    failures_ = 1;
    try_again_ = {};
  }
  const bool certain = absl::IsFailedPrecondition(failure_) || failures_ > kFailuresToTell;
  if (!certain || std::exchange(told_, true)) return std::nullopt;
  return absl::StrCat("cannot open a lane to ", address_.ToString(), " (", failure_.message(), ")");
}

}  // namespace embedshard::client
