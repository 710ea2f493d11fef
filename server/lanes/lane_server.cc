#include "server/lanes/lane_server.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "kernels/cpu/runtime/host_limits.h"
#include "wire/spin.h"

namespace embedshard::server {
namespace {

constexpr int kFewestThreads = 4;
constexpr int kMostThreads = 32;
// How long a thread waits for more of its lane's share, before it leaves the lane to epoll.
constexpr std::chrono::milliseconds kLongestLinger(2);
// How long one thread stays awake after a call. With a small model, the step's next comes by then.
constexpr std::chrono::milliseconds kLongestSpin(2);
constexpr std::chrono::seconds kShutdownGrace(5);
constexpr std::chrono::minutes kBetweenSweeps(1);  // Of the lanes that are idle.

}  // namespace

// A lane and its place in epoll, which reports it to one thread each time that it is armed.
class LaneServer::Slot {
 public:
  Slot(int epoll, uint64_t number) : epoll_(epoll), number_(number) {}

  bool Open(Descriptor connection, LaneResources& resources, std::function<void()> wake) {
    const MutexLock lock(mutex_);
    lane_.emplace(std::move(connection), resources, std::move(wake));
    return Arm(EPOLL_CTL_ADD, EPOLLIN);
  }

  // Null if it is closed, or another thread has it. Otherwise call Release or Close.
  Lane* Claim() {
    const MutexLock lock(mutex_);
    return !lane_ || std::exchange(claimed_, true) ? nullptr : &*lane_;
  }

  void Release() {
    const MutexLock lock(mutex_);
    claimed_ = false;
    const bool out = lane_->has_news(Clock::now()) || lane_->socket().wanted() == POLLOUT;
    Arm(EPOLL_CTL_MOD, out ? EPOLLOUT : EPOLLIN);
  }

  void Close() {
    const MutexLock lock(mutex_);
    if (lane_) Arm(EPOLL_CTL_DEL, 0);
    lane_.reset();
  }

  // Has a thread take it up if it has news. One that has it now will see to that in Release.
  void Wake(Clock::time_point now) {
    const MutexLock lock(mutex_);
    if (lane_ && !claimed_ && lane_->has_news(now)) Arm(EPOLL_CTL_MOD, EPOLLOUT);
  }

  // False if nothing can be due before a thread has next served it, other than its old age.
  bool CutIfExpired(Clock::time_point now) {
    const MutexLock lock(mutex_);
    if (!lane_ || claimed_) return false;
    if (lane_->expired(now)) lane_->socket().Cut();
    return !lane_->idle();
  }

  bool replying() const {
    const MutexLock lock(mutex_);
    return lane_ && (claimed_ || lane_->replying());
  }

 private:
  bool Arm(int operation, uint32_t events) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    epoll_event event{.events = events | EPOLLONESHOT, .data = {.u64 = number_}};
    return epoll_ctl(epoll_, operation, lane_->socket().descriptor(), &event) == 0;
  }

  const int epoll_;
  const uint64_t number_;
  mutable Mutex mutex_;
  std::optional<Lane> lane_ ABSL_GUARDED_BY(mutex_);  // Whoever has claimed it needs no lock.
  bool claimed_ ABSL_GUARDED_BY(mutex_) = false;
};

LaneServer::LaneServer(ServiceDoor& door, Service& service, std::unique_ptr<wire::TlsSource> tls,
                       prometheus::Registry& registry)
    : tls_(std::move(tls)),
      resources_{door, service.shard(), service.transfers(), tls_.get()},
      open_(prometheus::BuildGauge()
                .Name("embedshard_lanes")
                .Help("Clients' connections that are lanes.")
                .Register(registry)
                .Add({})),
      calls_(prometheus::BuildCounter()
                 .Name("embedshard_lane_requests_total")
                 .Help("Requests that have come over lanes.")
                 .Register(registry)
                 .Add({})),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      stop_(eventfd(0, EFD_CLOEXEC)) {}

absl::StatusOr<std::unique_ptr<LaneServer>> LaneServer::Start(ServiceDoor& door, Service& service,
                                                              std::unique_ptr<wire::TlsSource> tls,
                                                              prometheus::Registry& registry) {
  std::unique_ptr<LaneServer> server(new LaneServer(door, service, std::move(tls), registry));
  epoll_event event{.events = EPOLLIN, .data = {.u64 = 0}};
  if (epoll_ctl(server->epoll_.get(), EPOLL_CTL_ADD, server->stop_.get(), &event) != 0) {
    return absl::UnavailableError("cannot poll for lanes: are there descriptors to spare?");
  }
  return server;
}

LaneServer::~LaneServer() {
  const Clock::time_point deadline = Clock::now() + kShutdownGrace;
  while (std::ranges::any_of(Slots(), &Slot::replying) && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  eventfd_write(stop_.get(), 1);
  MutexLock lock(mutex_);
  std::vector<std::jthread> threads = std::move(threads_);
  lock.unlock();
  threads.clear();
  for (const std::shared_ptr<Slot>& slot : Slots()) slot->Close();
}

std::vector<std::shared_ptr<LaneServer::Slot>> LaneServer::Slots() const {
  std::vector<std::shared_ptr<Slot>> slots;
  const MutexLock lock(mutex_);
  slots.reserve(slots_.size());
  for (const auto& [number, slot] : slots_) slots.push_back(slot);
  return slots;
}

void LaneServer::Add(Descriptor connection) {
  static const size_t kThreads =
      std::clamp(kernels::cpu::UsableCores(), kFewestThreads, kMostThreads);
  const MutexLock lock(mutex_);
  const auto slot = std::make_shared<Slot>(epoll_.get(), ++last_number_);
  const auto wake = [weak = std::weak_ptr(slot)] {
    if (const std::shared_ptr<Slot> own = weak.lock()) own->Wake(Clock::now());
  };
  if (!slot->Open(std::move(connection), resources_, wake)) return;
  slots_[last_number_] = watched_[last_number_] = slot;
  open_.Set(static_cast<double>(slots_.size()));
  // One more than the lanes, as one may be running a call.
  while (threads_.size() < std::min(kThreads, slots_.size() + 1)) {
    threads_.emplace_back([this] { Work(); });
  }
}

void LaneServer::Expire(Clock::time_point now) {
  MutexLock lock(mutex_);
  std::map<uint64_t, std::shared_ptr<Slot>> watched = std::exchange(watched_, {});
  if (now - swept_ >= kBetweenSweeps) {
    watched = slots_;
    swept_ = now;
  }
  lock.unlock();
  std::erase_if(watched, [&](const auto& entry) {
    entry.second->Wake(now);
    return !entry.second->CutIfExpired(now);
  });
  lock.lock();
  watched_.merge(watched);
}

void LaneServer::Work() {
  for (bool eager = false;;) {
    epoll_event event{};
    const auto next = [&](int ms) { return epoll_wait(epoll_.get(), &event, 1, ms) == 1; };
    ++idle_;
    bool found = false;
    if (eager && !spinning_.exchange(true)) {
      found = wire::Spin(kLongestSpin, [&] { return next(0); });
      spinning_ = false;
    }
    while (!found) found = next(-1);
    --idle_;
    if (event.data.u64 == 0) return;
    eager = Serve(event.data.u64);
  }
}

bool LaneServer::Serve(uint64_t number) {
  MutexLock lock(mutex_);
  const auto entry = slots_.find(number);
  const std::shared_ptr<Slot> slot = entry != slots_.end() ? entry->second : nullptr;
  lock.unlock();
  Lane* const lane = slot != nullptr ? slot->Claim() : nullptr;
  if (lane == nullptr) return false;

  const bool was_replying = lane->replying();
  std::shared_ptr<LaneCall> ready;
  // Other lanes may be waiting for a thread, unless one is idle.
  const auto linger = [&] { return idle_ > 0 && lane->socket().Await(kLongestLinger); };
  if (lane->Advance(linger, ready).ok()) {
    slot->Release();
    lock.lock();
    watched_.try_emplace(number, slot);
  } else {
    slot->Close();
    lock.lock();
    slots_.erase(number);
    open_.Set(static_cast<double>(slots_.size()));
  }
  lock.unlock();
  if (ready == nullptr) return was_replying;
  calls_.Increment();
  ready->Run(resources_.door);
  return true;
}

}  // namespace embedshard::server
