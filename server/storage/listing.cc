#include "server/storage/listing.h"

#include <algorithm>

#include "base/status_macros.h"

namespace embedshard::server {
namespace {

// Slots that are read from the device at a time.
constexpr int64_t kWindow = 1 << 18;

template <typename T>
absl::Status Fetch(const T* from, int64_t count, std::vector<T>& to, kernels::Backend& backend) {
  to.resize(count);
  return backend.CopyNow(from, to.data(), count * sizeof(T));
}

}  // namespace

Roster RosterOf(TablePartition& table, Listed listed) {
  const Storage& storage = table.storage();
  const std::optional<Directory>& directory =
      listed == Listed::kCandidates ? storage.candidates : storage.keys;
  Roster roster{.slots = listed == Listed::kCandidates ? 0 : table.local_rows()};
  if (directory) {
    const kernels::DirectoryView view = directory->view();
    roster = {.slots = view.slots, .ids = view.index.ids, .usage = view.usage};
  }
  if (listed == Listed::kChangedRows && storage.changes) {
    roster.only = storage.changes->data<uint32_t>();
  }
  return roster;
}

absl::StatusOr<Listing> ListIds(const TablePartition& table, const Roster& roster, int64_t cursor,
                                int64_t limit, kernels::Backend& backend) {
  const bool keyed = roster.ids != nullptr;
  Listing listing;
  std::vector<int64_t> ids;
  std::vector<kernels::SlotUsage> usage;
  std::vector<uint32_t> bits;
  for (int64_t first = cursor / 32 * 32; first < roster.slots; first += kWindow) {
    const int64_t count = std::min(kWindow, roster.slots - first);
    if (roster.only != nullptr) {
      ES_RETURN_IF_ERROR(Fetch(roster.only + first / 32, (count + 31) / 32, bits, backend));
      if (std::ranges::all_of(bits, [](uint32_t word) { return word == 0; })) continue;
    }
    if (keyed) {
      ES_RETURN_IF_ERROR(Fetch(roster.ids + first, count, ids, backend));
      ES_RETURN_IF_ERROR(Fetch(roster.usage + first, count, usage, backend));
    }
    for (int64_t i = std::max<int64_t>(cursor - first, 0); i < count; ++i) {
      if (roster.only != nullptr && (bits[i / 32] >> (i % 32) & 1) == 0) continue;
      const int64_t id = keyed ? ids[i] : table.placement().IdOf(table.partition(), first + i);
      if (keyed ? usage[i].uses == 0 : id >= table.definition().rows) continue;
      if (std::ssize(listing.ids) == limit) {
        listing.next = first + i;
        return listing;
      }
      listing.ids.push_back(id);
      listing.slots.push_back(first + i);
      if (!keyed) continue;
      listing.stamps.push_back(usage[i].stamp);
      listing.uses.push_back(usage[i].uses - 1);
    }
  }
  return listing;
}

}  // namespace embedshard::server
