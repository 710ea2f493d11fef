#include "server/storage/directory.h"

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/storage/fatal.h"

namespace embedshard::server {
namespace {

// Linear probing stays short with at most half of the entries live, and three quarters not empty.
constexpr int64_t kEntriesPerSlot = 2;
constexpr int64_t kSmallestGrowth = 1024;
// Growing rebuilds the index, which a large directory should not do for a few slots.
constexpr int64_t kSlotsPerSpare = 1024;

}  // namespace

Directory::Directory(kernels::Backend& backend, int64_t limit)
    : backend_(backend),
      limit_(limit),
      entries_(backend.NewRegion(kernels::Memory::kDevice)),
      ids_(backend.NewRegion(kernels::Memory::kDevice)),
      usage_(backend.NewRegion(kernels::Memory::kDevice)),
      free_slots_(backend.NewRegion(kernels::Memory::kDevice)) {}

kernels::DirectoryView Directory::view() const {
  return {.index = {.entries = entries_->data<uint32_t>(),
                    .ids = ids_->data<int64_t>(),
                    .salt = kernels::HashSalt(),
                    .size = static_cast<uint32_t>(kEntriesPerSlot * slots_),
                    .slot_mask = static_cast<uint32_t>(
                        std::bit_ceil(static_cast<uint64_t>(slots_) + 2) - 1)},
          .usage = usage_->data<kernels::SlotUsage>(),
          .free_slots = free_slots_->data<int32_t>(),
          .slots = static_cast<int32_t>(slots_),
          .free_count = static_cast<int32_t>(free_count_)};
}

int64_t Directory::bytes() const {
  return static_cast<int64_t>(entries_->size() + ids_->size() + usage_->size() +
                              free_slots_->size());
}

int64_t Directory::LeastSlots(int64_t spare) const { return std::max(slots_, live() + spare); }

int64_t Directory::AmpleSlots(int64_t spare, int64_t missing) const {
  const int64_t least = LeastSlots(spare);
  if (least == slots_) return least;
  const int64_t wanted = std::max(least + missing, slots_ + std::max(slots_ / 4, kSmallestGrowth));
  // Slots past the limit serve only a call's missing ids, so they wait until one needs them.
  const int64_t past_limit = std::max(least, std::max(limit_, live()) + missing) +
                             std::max(missing / 4, limit_ / kSlotsPerSpare);
  return std::max(least, std::min({wanted, least <= limit_ ? limit_ : past_limit, kMaxSlots}));
}

absl::Status Directory::Grow(int64_t slots) {
  if (slots <= slots_) return absl::OkStatus();
  if (slots > kMaxSlots) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "a shard would hold %d rows, want at most %d; use more shards", slots, kMaxSlots));
  }
  ES_RETURN_IF_ERROR(backend_.Wait());
  ES_RETURN_IF_ERROR(entries_->Grow(kEntriesPerSlot * slots * sizeof(uint32_t)));
  ES_RETURN_IF_ERROR(ids_->Grow(slots * sizeof(int64_t)));
  ES_RETURN_IF_ERROR(usage_->Grow(slots * sizeof(kernels::SlotUsage)));
  ES_RETURN_IF_ERROR(free_slots_->Grow(slots * sizeof(int32_t)));
  kernels::AddSlots add{view(), static_cast<int32_t>(slots_)};
  add.directory.slots = static_cast<int32_t>(slots);
  ES_RETURN_IF_ERROR(backend_.Run({{add}}));
  free_count_ += slots - slots_;
  slots_ = slots;
  return Reindex();
}

absl::Status Directory::Refresh(int64_t missing) {
  const bool crowded = 4 * (used_entries_ + missing) > 3 * kEntriesPerSlot * slots_;
  return crowded ? Reindex() : absl::OkStatus();
}

absl::Status Directory::Reindex() {
  const int64_t bytes = kEntriesPerSlot * slots_ * int64_t{sizeof(uint32_t)};
  used_entries_ = live();
  ES_RETURN_IF_ERROR(Fatal(backend_.Run({{kernels::FillBytes{entries_->data(), bytes, true}}})));
  return Fatal(backend_.Run({{kernels::IndexSlots{view()}}}));
}

absl::Status Directory::Alter(int64_t limit, int64_t steps) {
  constexpr int64_t kWindow = 1 << 20;
  limit_ = limit;
  by_age_.Clear();
  by_frequency_.Clear();
  ES_RETURN_IF_ERROR(backend_.Wait());
  std::vector<kernels::SlotUsage> window;
  for (int64_t first = 0; steps != 0 && first < slots_; first += kWindow) {
    window.resize(std::min(kWindow, slots_ - first));
    kernels::SlotUsage* const own = usage_->data<kernels::SlotUsage>() + first;
    const size_t bytes = std::span(window).size_bytes();
    ES_RETURN_IF_ERROR(backend_.CopyNow(own, window.data(), bytes));
    for (kernels::SlotUsage& usage : window) usage.stamp += static_cast<uint32_t>(steps);
    ES_RETURN_IF_ERROR(backend_.CopyNow(window.data(), own, bytes));
  }
  return absl::OkStatus();
}

void Directory::Inserted(int64_t count) {
  free_count_ -= count;
  used_entries_ += count;
}

void Directory::Released(int64_t count) {
  free_count_ += count;
  released_ += count;
}

}  // namespace embedshard::server
