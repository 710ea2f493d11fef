#include "client/cli/signals.h"

#include <atomic>
#include <chrono>
#include <csignal>
#include <initializer_list>

namespace embedshard::cli {
namespace {

using Clock = std::chrono::steady_clock;

// `timeout` signals its child and then its whole group, which is one request and not two.
constexpr std::chrono::milliseconds kEcho(100);

constinit std::atomic<int> caught = 0;
constinit std::atomic<Clock::time_point> caught_at = Clock::time_point::max();

void EndBy(int number) {
  std::signal(number, SIG_DFL);
  std::raise(number);
}

void Catch(int number) {
  if (int none = 0; caught.compare_exchange_strong(none, number)) {
    caught_at = Clock::now();
  } else if ((number == SIGINT || number == SIGTERM) && Clock::now() - kEcho > caught_at.load()) {
    EndBy(number);
  }
}

}  // namespace

void CatchSignals() {
  for (const int number : {SIGINT, SIGTERM, SIGPIPE, SIGHUP}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN && (number == SIGHUP || number == SIGPIPE)) continue;
    action.sa_handler = Catch;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
}

bool Signalled() { return caught != 0; }

void EndIfSignalled() {
  if (Signalled()) EndBy(caught);
}

}  // namespace embedshard::cli
