#include "server/request/transfers.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "wire/limits.h"
#include "wire/shortage.h"

namespace embedshard::server {
namespace {

absl::Status Unknown() {
  return absl::UnavailableError("the transfer is unknown or incomplete; it may have expired");
}

absl::Status CheckRange(int64_t offset, int64_t size, int64_t total) {
  if (offset >= 0 && size > 0 && size <= wire::kMaxStripeBytes && offset <= total - size) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("got a stripe of %d bytes at %d, want 1 to %d, within a payload of %d", size,
                      offset, wire::kMaxStripeBytes, total));
}

}  // namespace

absl::StatusOr<wire::HostBytes> ReadCharged(const ChargedPayload& from, int64_t offset,
                                            int64_t size, wire::Pools& pools) {
  ES_ASSIGN_OR_RETURN(wire::HostBytes bytes, pools.Read(from.payload, offset, size));
  const auto owners = std::make_shared<std::pair<kernels::Loan, Budget::Charge>>(
      std::move(bytes.owner), from.charge);
  bytes.owner = {owners, owners->first.get()};
  return bytes;
}

absl::StatusOr<ChargedPayload> Transfers::Admit(uint64_t writer, int64_t size) {
  if (size > limits_.message_bytes) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the payload is %d bytes, want at most %d (--max_message_bytes)", size,
                        limits_.message_bytes));
  }
  ES_ASSIGN_OR_RETURN(Budget::Charge charge,
                      budget_.Admit(writer, std::max(size, Budget::kLeastCharge)));
  absl::StatusOr<wire::Payload> payload = pools_.NewPayload(size);
  ES_RETURN_IF_ERROR(RetryIfShort(payload.status(), writer));
  return ChargedPayload{*std::move(payload), std::move(charge)};
}

absl::StatusOr<std::shared_ptr<Transfers::Transfer>> Transfers::Claim(const Stripe& stripe,
                                                                      int64_t size) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Transfer>& transfer = uploads_[stripe.transfer];
  if (transfer == nullptr) {
    transfer = std::make_shared<Transfer>();
    transfer->size = stripe.total_bytes;
  }
  transfer->used = Clock::now();
  const auto next = transfer->stripes.lower_bound(stripe.offset);
  if (transfer->size != stripe.total_bytes || transfer->stripes.size() >= wire::kMaxStripes ||
      (next != transfer->stripes.end() && next->first < stripe.offset + size) ||
      (next != transfer->stripes.begin() && std::prev(next)->second > stripe.offset)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the stripe at %d overlaps another, differs in `size`, or is one too many", stripe.offset));
  }
  transfer->stripes.emplace_hint(next, stripe.offset, stripe.offset + size);
  return transfer;
}

absl::Status Transfers::Upload(const Stripe& stripe, std::span<const std::string_view> pieces) {
  const int64_t size = wire::TotalBytes(pieces);
  ES_RETURN_IF_ERROR(CheckRange(stripe.offset, size, std::max<int64_t>(stripe.total_bytes, 0)));
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<Transfer> transfer, Claim(stripe, size));
  std::call_once(transfer->admitting,
                 [&] { transfer->held = Admit(stripe.writer, stripe.total_bytes); });
  absl::Status status = transfer->held.status();
  if (status.ok()) {
    status =
        RetryIfShort(pools_.Write(transfer->held->payload, stripe.offset, pieces), stripe.writer);
  }

  const MutexLock lock(mutex_);
  if (status.ok()) {
    transfer->moved += size;
  } else {
    uploads_.erase(stripe.transfer);
  }
  return status;
}

absl::StatusOr<ChargedPayload> Transfers::Take(uint64_t name) {
  const MutexLock lock(mutex_);
  const auto entry = uploads_.extract(name);
  if (entry.empty() || entry.mapped()->moved != entry.mapped()->size) return Unknown();
  return entry.mapped()->held;
}

uint64_t Transfers::Offer(ChargedPayload payload) {
  const auto transfer = std::make_shared<Transfer>();
  transfer->size = payload.payload.size;
  transfer->used = Clock::now();
  transfer->held = std::move(payload);
  const uint64_t name = NewRandomName();
  const MutexLock lock(mutex_);
  downloads_[name] = transfer;
  return name;
}

absl::StatusOr<wire::HostBytes> Transfers::Download(uint64_t name, int64_t offset, int64_t size) {
  std::shared_ptr<Transfer> transfer;
  {
    const MutexLock lock(mutex_);
    const auto found = downloads_.find(name);
    if (found == downloads_.end()) return Unknown();
    transfer = found->second;
    ES_RETURN_IF_ERROR(CheckRange(offset, size, transfer->size));
    transfer->used = Clock::now();
    transfer->moved += size;
    if (transfer->moved >= transfer->size) downloads_.erase(found);
  }
  return ReadCharged(*transfer->held, offset, size, pools_);
}

void Transfers::Expire(Clock::time_point now) {
  const MutexLock lock(mutex_);
  for (Table* table : {&uploads_, &downloads_}) {
    std::erase_if(*table, [&](const auto& entry) {
      return now - entry.second->used >= limits_.transfer_timeout;
    });
  }
}

}  // namespace embedshard::server
