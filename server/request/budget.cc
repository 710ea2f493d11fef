#include "server/request/budget.h"

#include "absl/strings/str_format.h"

namespace embedshard::server {

absl::StatusOr<Budget::Charge> Budget::Admit(uint64_t writer, int64_t bytes, int64_t held) {
  const MutexLock lock(mutex_);
  int64_t& total = writer == 0 ? lookup_bytes_ : update_bytes_;
  const auto account = accounts_.find(writer);
  if (account != accounts_.end()) {
    // Twice an update, as the attempts that a rank has given up may linger.
    if (account->second.bytes + bytes > 2 * limits_.update_bytes) {
      return absl::UnavailableError("the writer has too many bytes in flight (--max_update_bytes)");
    }
  } else if (total > held && total + bytes > limits_.bytes_in_flight) {
    return absl::UnavailableError(absl::StrFormat(
        "the shard is busy: %d bytes are in flight, and %d more would pass --max_bytes_in_flight",
        total, bytes));
  } else if (writer != 0 && std::ssize(accounts_) >= limits_.unfinished_updates) {
    return absl::UnavailableError(
        absl::StrFormat("the shard is busy: %d updates are unfinished (--max_unfinished_updates)",
                        accounts_.size()));
  }

  total += bytes;
  if (writer != 0) {
    Account& own = accounts_[writer];
    own = {own.bytes + bytes, own.charges + 1};
  }
  return Charge(this, [this, writer, bytes, &total](void* /*budget*/) {
    const MutexLock releasing(mutex_);
    total -= bytes;
    if (writer == 0) return;
    Account& own = accounts_[writer];
    own.bytes -= bytes;
    if (--own.charges == 0) accounts_.erase(writer);
  });
}

int64_t Budget::lookup_bytes() const {
  const MutexLock lock(mutex_);
  return lookup_bytes_;
}

int64_t Budget::update_bytes() const {
  const MutexLock lock(mutex_);
  return update_bytes_;
}

}  // namespace embedshard::server
