#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "wire/carrier.h"

namespace embedshard::client {

// The attempts that a flight leaves to another carrier. It is called as a Flight is.
class Fallback {
 public:
  using AwaitOwn = absl::FunctionRef<wire::Attempt*(std::chrono::nanoseconds)>;

  Fallback(wire::Carrier& carrier, const wire::RoundTrip& round_trip, wire::Traffic& traffic)
      : carrier_(carrier), round_trip_(round_trip), traffic_(traffic) {}

  void Start(std::span<wire::Attempt* const> attempts) {
    if (attempts.empty()) return;
    under_way_ += attempts.size();
    flight().Start(attempts);
  }

  // Waits for these and, if it has any, for the flight's own. It takes short turns at both.
  wire::Attempt* Await(std::chrono::nanoseconds patience, bool any_own, AwaitOwn await_own) {
    if (any_own && under_way_ == 0) return await_own(patience);
    if (any_own) {
      patience = std::min<std::chrono::nanoseconds>(patience, std::chrono::milliseconds(1));
      if (wire::Attempt* const own = await_own(patience)) return own;
    }
    wire::Attempt* const attempt = flight().Await(patience);
    if (attempt != nullptr) --under_way_;
    return attempt;
  }

  void Cancel() {
    if (flight_ != nullptr) flight_->Cancel();
  }

 private:
  wire::Flight& flight() {
    if (flight_ == nullptr) flight_ = carrier_.Begin(round_trip_, traffic_);
    return *flight_;
  }

  wire::Carrier& carrier_;
  const wire::RoundTrip& round_trip_;
  wire::Traffic& traffic_;
  std::unique_ptr<wire::Flight> flight_;
  size_t under_way_ = 0;
};

}  // namespace embedshard::client
