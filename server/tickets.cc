#include "server/tickets.h"

#include <utility>

#include "proto/instance.h"

namespace embedshard::server {
namespace {

// Longer than any forward and backward pass. An update that comes later sends its ids.
constexpr std::chrono::minutes kLife(2);
// Beside the payload: an id's sorted pair, number and slot, and a feature's descriptions.
constexpr int64_t kBytesPerId = 28;
constexpr int64_t kBytesPerFeature = 1024;

}  // namespace

uint64_t Tickets::Add(Job features) {
  int64_t bytes = features.id_count() * kBytesPerId +
                  std::ssize(features.features) * kBytesPerFeature + kBytesPerFeature +
                  std::ssize(features.tables) * int64_t{sizeof(features.tables[0])};
  for (const kernels::Loan& loan : features.memory) bytes += loan ? loan->size() : 0;
  if (bytes > most_bytes_) return 0;
  const uint64_t ticket = NewInstance();
  const std::lock_guard lock(mutex_);
  while (bytes_ + bytes > most_bytes_) Remove(entries_.begin());
  bytes_ += bytes;
  by_ticket_[ticket] =
      entries_.insert(entries_.end(), {ticket, std::move(features), bytes, Clock::now()});
  return ticket;
}

Job Tickets::Remove(Entries::iterator entry) {
  Job features = std::move(entry->features);
  bytes_ -= entry->bytes;
  by_ticket_.erase(entry->ticket);
  entries_.erase(entry);
  return features;
}

std::optional<Job> Tickets::Take(uint64_t ticket) {
  const std::lock_guard lock(mutex_);
  const auto found = by_ticket_.find(ticket);
  if (found == by_ticket_.end()) return std::nullopt;
  return Remove(found->second);
}

void Tickets::Expire(Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  while (!entries_.empty() && now - entries_.front().made >= kLife) Remove(entries_.begin());
}

int64_t Tickets::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

}  // namespace embedshard::server
