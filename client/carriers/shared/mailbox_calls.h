#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "base/stopwatch.h"
#include "client/carriers/shared/shared_link.h"
#include "wire/carrier.h"
#include "wire/local/mailbox.h"

namespace embedshard::client {

// Those attempts of one round trip that go through mailboxes. It is called as a Flight is.
class MailboxCalls {
 public:
  MailboxCalls(const wire::RoundTrip& round_trip, wire::Traffic& traffic)
      : round_trip_(round_trip), traffic_(traffic) {}

  // False if the attempt must go another way: it is too large, or the shard gives no mailbox.
  bool Start(wire::Attempt& attempt, const std::shared_ptr<SharedLink>& link,
             const std::string& authorization);
  wire::Attempt* Await(std::chrono::nanoseconds patience);
  void Cancel() { cancelled_ = true; }

  bool empty() const { return calls_.empty(); }

 private:
  struct Call {
    wire::Attempt* attempt;
    std::shared_ptr<SharedLink> link;
    std::unique_ptr<wire::Mailbox> mailbox;
    Clock::time_point started;
  };

  absl::Status Receive(Call& call);
  wire::Attempt* End(size_t index, const absl::Status& status);

  const wire::RoundTrip& round_trip_;
  wire::Traffic& traffic_;
  std::vector<Call> calls_;
  bool cancelled_ = false;
};

}  // namespace embedshard::client
