#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/engine/limits.h"
#include "server/request/budget.h"
#include "wire/payload.h"

namespace embedshard::server {

// A payload with its share of the bytes in flight.
struct ChargedPayload {
  wire::Payload payload;
  Budget::Charge charge;
};

// As Pools::Read. The charge lasts until the bytes have been sent, however slowly a client reads.
absl::StatusOr<wire::HostBytes> ReadCharged(const ChargedPayload& from, int64_t offset,
                                            int64_t size, wire::Pools& pools);

// Payloads that travel in stripes. Any thread may call it, and stripes are copied side by side.
// UNAVAILABLE means that a transfer is unknown, or that there is no room for it now.
class Transfers {
 public:
  struct Stripe {
    uint64_t transfer = 0;
    int64_t offset = 0;
    int64_t total_bytes = 0;
    uint64_t writer = 0;
  };

  Transfers(wire::Pools& pools, Budget& budget, const Limits& limits)
      : pools_(pools), budget_(budget), limits_(limits) {}

  // Room for a request's payload.
  absl::StatusOr<ChargedPayload> Admit(uint64_t writer, int64_t size);

  absl::Status Upload(const Stripe& stripe, std::span<const std::string_view> pieces);
  // Ends an upload that is complete. Nothing writes its payload from then on.
  absl::StatusOr<ChargedPayload> Take(uint64_t transfer);

  // Returns the name under which a reply's payload can be downloaded.
  uint64_t Offer(ChargedPayload payload);
  absl::StatusOr<wire::HostBytes> Download(uint64_t transfer, int64_t offset, int64_t size);

  void Expire(Clock::time_point now);

 private:
  struct Transfer {
    int64_t size = 0;
    Clock::time_point used;
    int64_t moved = 0;
    std::map<int64_t, int64_t> stripes;  // Where each that has been uploaded begins and ends.

    std::once_flag admitting;  // Outside the lock, as it may allocate.
    absl::StatusOr<ChargedPayload> held;
  };
  using Table = std::map<uint64_t, std::shared_ptr<Transfer>>;

  absl::StatusOr<std::shared_ptr<Transfer>> Claim(const Stripe& stripe, int64_t size);

  wire::Pools& pools_;
  Budget& budget_;
  const Limits limits_;
  Mutex mutex_;
  Table uploads_ ABSL_GUARDED_BY(mutex_);
  Table downloads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
