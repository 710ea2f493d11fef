#include "server/request/tickets.h"

#include <utility>

#include "base/random_name.h"

namespace embedshard::server {
namespace {

// Longer than any forward and backward pass. An update that comes later sends its ids.
constexpr std::chrono::minutes kLife(2);
// Beside the payload: an id's sorted pair, number and slot, and a feature's descriptions.
constexpr int64_t kBytesPerId = 28;
constexpr int64_t kBytesPerFeature = 1024;

}  // namespace

uint64_t Tickets::Add(Op features) { return Keep({std::move(features)}, /*held=*/false); }
std::optional<Op> Tickets::Take(uint64_t ticket) { return Take(ticket, /*held=*/false); }
uint64_t Tickets::Hold(LookupOp lookup) { return Keep(std::move(lookup), /*held=*/true); }
std::optional<LookupOp> Tickets::TakeHeld(uint64_t ticket) { return Take(ticket, /*held=*/true); }

uint64_t Tickets::Keep(LookupOp features, bool held) {
  int64_t bytes = features.id_count() * kBytesPerId +
                  std::ssize(features.features) * kBytesPerFeature + kBytesPerFeature +
                  std::ssize(features.tables) * int64_t{sizeof(features.tables[0])};
  for (const kernels::Loan& loan : features.memory) bytes += loan ? loan->size() : 0;
  if (bytes > most_bytes_) return 0;
  const uint64_t ticket = NewRandomName();
  const MutexLock lock(mutex_);
  while (bytes_ + bytes > most_bytes_) Remove(entries_.begin());
  bytes_ += bytes;
  by_ticket_[ticket] =
      entries_.insert(entries_.end(), {ticket, std::move(features), held, bytes, Clock::now()});
  return ticket;
}

LookupOp Tickets::Remove(Entries::iterator entry) {
  LookupOp features = std::move(entry->features);
  bytes_ -= entry->bytes;
  by_ticket_.erase(entry->ticket);
  entries_.erase(entry);
  return features;
}

std::optional<LookupOp> Tickets::Take(uint64_t ticket, bool held) {
  const MutexLock lock(mutex_);
  const auto found = by_ticket_.find(ticket);
  if (found == by_ticket_.end() || found->second->held != held) return std::nullopt;
  return Remove(found->second);
}

void Tickets::Expire(Clock::time_point now) {
  const MutexLock lock(mutex_);
  while (!entries_.empty() && now - entries_.front().made >= kLife) Remove(entries_.begin());
}

int64_t Tickets::bytes() const {
  const MutexLock lock(mutex_);
  return bytes_;
}

}  // namespace embedshard::server
