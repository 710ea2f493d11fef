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

absl::StatusOr<Listing> ListIds(TablePartition& table, Listed listed, int64_t cursor, int64_t limit,
                                kernels::Backend& backend) {
  Listing listing;
  const Storage& storage = table.storage();
  const std::optional<Directory>& directory =
      listed == Listed::kCandidates ? storage.candidates : storage.keys;
  if (listed == Listed::kCandidates && !directory) return listing;
  const int64_t end = directory ? directory->slots() : table.local_rows();
  const bool only_changed = listed == Listed::kChangedRows && storage.changes;

  std::vector<int64_t> ids;
  std::vector<kernels::SlotUsage> usage;
  std::vector<uint32_t> bits;
  for (int64_t first = cursor / 32 * 32; first < end; first += kWindow) {
    const int64_t count = std::min(kWindow, end - first);
    if (only_changed) {
      ES_RETURN_IF_ERROR(
          Fetch(storage.changes->data<uint32_t>() + first / 32, (count + 31) / 32, bits, backend));
    }
    if (directory) {
      const kernels::DirectoryView view = directory->view();
      ES_RETURN_IF_ERROR(Fetch(view.index.ids + first, count, ids, backend));
      ES_RETURN_IF_ERROR(Fetch(view.usage + first, count, usage, backend));
    }
    for (int64_t i = std::max<int64_t>(cursor - first, 0); i < count; ++i) {
      if (only_changed && (bits[i / 32] >> (i % 32) & 1) == 0) continue;
      const int64_t id =
          directory ? ids[i] : table.layout().placement.IdOf(table.partition(), first + i);
      if (directory ? usage[i].uses == 0 : id >= table.definition().rows) continue;
      if (std::ssize(listing.ids) == limit) {
        listing.next = first + i;
        return listing;
      }
      listing.ids.push_back(id);
      if (!directory) continue;
      listing.stamps.push_back(usage[i].stamp);
      listing.uses.push_back(usage[i].uses - 1);
    }
  }
  return listing;
}

}  // namespace embedshard::server
