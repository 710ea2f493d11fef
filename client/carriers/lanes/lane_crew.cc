#include "client/carriers/lanes/lane_crew.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <iterator>
#include <utility>

#include "client/carriers/interruption.h"
#include "wire/spin.h"

namespace embedshard::client {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kLongestLinger(2);
constexpr milliseconds kLateHelper(5);
// From the start of a round trip. A sleeping core takes longer to wake than a small call takes.
constexpr milliseconds kLongestSpin(3);

// Gives the job a turn, which ends in time for the caller to look at the clock.
void Turn(LaneJob& job, bool alone) {
  const Clock::time_point end = Clock::now() + kInterruptionInterval;
  job.Advance([&] { return alone && Clock::now() < end && job.socket().Await(kLongestLinger); });
}

// Waits for some of the jobs, or for the bell, and advances them. True if anything was ready.
bool Poll(std::vector<LaneJob>& jobs, int bell, milliseconds patience) {
  std::vector<pollfd> polled;
  polled.reserve(jobs.size() + 1);
  for (const LaneJob& job : jobs)
    polled.push_back({job.socket().descriptor(), job.socket().wanted()});
  polled.push_back({bell, POLLIN});
  const bool any = poll(polled.data(), polled.size(), static_cast<int>(patience.count())) > 0;
  if (eventfd_t rings = 0; polled.back().revents != 0) eventfd_read(bell, &rings);
  for (size_t i = 0; i < jobs.size(); ++i) {
    polled[i].revents != 0 ? Turn(jobs[i], jobs.size() == 1) : jobs[i].CheckSilence();
  }
  std::erase_if(jobs, std::mem_fn(&LaneJob::ended));
  return any;
}

void Begin(std::vector<LaneJob> jobs, std::vector<LaneJob>& running) {
  for (LaneJob& job : jobs) {
    Turn(job, jobs.size() == 1 && running.empty());
    if (!job.ended()) running.push_back(std::move(job));
  }
}

}  // namespace

struct LaneCrew::Shift {
  void Run(int bell) {
    if (taken.exchange(true)) return;
    std::vector<LaneJob> running;
    size_t left = jobs.size();
    Begin(std::move(jobs), running);
    while (true) {
      if (std::exchange(left, running.size()) != running.size()) eventfd_write(bell, 1);
      if (running.empty()) return;
      Poll(running, -1, milliseconds(500));
    }
  }

  std::vector<LaneJob> jobs;
  std::atomic<bool> taken = false;
  const Clock::time_point posted = Clock::now();
};

void LaneCrew::Add(std::vector<LaneJob> jobs) {
  int64_t bytes = 0;
  for (const LaneJob& job : jobs) bytes += job.bytes();
  int64_t hands = std::min({bytes / wire::kLeastShare, std::ssize(jobs), int64_t{size_}});
  if (hands > 1 && bell_ == nullptr) {
    bell_ = std::make_shared<Descriptor>(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  }
  if (hands <= 1 || !*bell_) return Begin(std::move(jobs), own_);

  std::vector<std::vector<LaneJob>> hand_outs(hands);
  for (size_t i = 0; i < jobs.size(); ++i) hand_outs[i % hands].push_back(std::move(jobs[i]));
  while (--hands > 0) {
    const std::shared_ptr<Shift> shift =
        shifts_.emplace_back(new Shift{std::move(hand_outs[hands])});
    helpers_.Post([shift, bell = bell_] { shift->Run(bell->get()); });
  }
  Begin(std::move(hand_outs[0]), own_);
}

void LaneCrew::TakeOverLateShifts() {
  for (std::shared_ptr<Shift>& shift : shifts_) {
    if (!shift->taken && Clock::now() - shift->posted < kLateHelper) continue;
    if (!shift->taken.exchange(true)) Begin(std::move(shift->jobs), own_);
    shift = nullptr;
  }
  std::erase(shifts_, nullptr);
}

bool LaneCrew::Work(std::chrono::nanoseconds patience, absl::FunctionRef<bool()> done) {
  const Clock::time_point end = Clock::now() + patience;
  const int bell = bell_ != nullptr ? bell_->get() : -1;
  while (!done()) {
    const Clock::time_point now = Clock::now();
    const auto soon = [&] { return done() || Poll(own_, -1, {}); };
    // With none of its own left, it waits only for helpers that are about to end too.
    const Clock::duration spin = own_.empty() ? milliseconds(1) : begun_ + kLongestSpin - now;
    if (!wire::Spin(std::min(spin, end - now), soon)) {
      const auto left = std::chrono::ceil<milliseconds>(std::max(end - Clock::now(), {}));
      Poll(own_, bell, shifts_.empty() ? left : std::min(left, kLateHelper));
    }
    TakeOverLateShifts();
    if (Clock::now() >= end) return done();
  }
  return true;
}

}  // namespace embedshard::client
