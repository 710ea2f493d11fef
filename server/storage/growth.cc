#include "server/storage/growth.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/size_text.h"
#include "base/status_macros.h"
#include "table/checks.h"

namespace embedshard::server {
namespace {

// Holding the working memory takes milliseconds, which a table this small is not worth.
constexpr int64_t kSmallTableBytes = int64_t{1} << 20;

}  // namespace

Promise::Promise(std::shared_ptr<TablePartition> table, int64_t keys, int64_t cache_slots)
    : table_(std::move(table)), keys_(keys), cache_slots_(cache_slots) {
  table_->counters().promised_keys += keys_;
  table_->counters().promised_cache_slots += cache_slots_;
}

void Promise::Release() {
  table_->counters().promised_keys -= std::exchange(keys_, 0);
  table_->counters().promised_cache_slots -= std::exchange(cache_slots_, 0);
}

absl::Status Growth::Grow(TablePartition& table, Directory& directory, int64_t slots) {
  Storage& storage = table.storage();
  if (storage.keys && &directory == &*storage.keys) return table.GrowKeys(slots, backend_);
  if (storage.cache && &directory == &storage.cache->directory) {
    return table.GrowCache(slots, backend_);
  }
  return directory.Grow(slots);
}

// Only allocating it shows that it is there: no figure of free memory covers every kind of limit.
absl::Status Growth::HoldWorkingMemory(const TablePartition& table, int64_t slots) {
  const int64_t bytes = slots * (BytesPerRow(table.definition()) + Directory::kBytesPerSlot);
  if (table.alone() || bytes <= kSmallTableBytes || working_.size() > 0) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(working_, backend_.Allocate(working_bytes_, kernels::Memory::kDevice));
  return absl::OkStatus();
}

absl::Status Growth::Make(TablePartition& table, Directory& directory, int64_t spare,
                          int64_t missing) {
  const int64_t least = directory.LeastSlots(spare);
  if (least == directory.slots()) return absl::OkStatus();
  const int64_t ample = directory.AmpleSlots(spare, missing);
  absl::Status status = HoldWorkingMemory(table, ample);
  if (status.ok()) {
    status = Grow(table, directory, ample);
    if (absl::IsResourceExhausted(status)) status = Grow(table, directory, least);
  }
  if (absl::IsResourceExhausted(status) && urgent_) {
    working_ = {};
    status = Grow(table, directory, least);
  }
  if (absl::IsResourceExhausted(status)) {
    status = absl::ResourceExhaustedError(absl::StrFormat(
        "the shard has no memory to grow it from %d rows to %d (%s); free some memory, resize the "
        "fleet, or restore a checkpoint on more shards",
        directory.slots(), least, status.message()));
  }
  return InTable(table.name(), status);
}

std::string WarnOfOutgrowing(const TablePartition& created,
                             std::span<const std::shared_ptr<TablePartition>> tables,
                             const kernels::Backend& backend, const kernels::MemoryUsage& usage) {
  Bytes wanted;
  Bytes available{usage.free_bytes, kernels::FreeHostBytes()};
  for (const std::shared_ptr<TablePartition>& table : tables) {
    const Bytes held{table->memory_bytes(), table->counters().host_bytes};
    const Bytes full = table->footprint().WhenFull();
    wanted.device += std::max(full.device, held.device);
    wanted.host += std::max(full.host, held.host);
    available = {available.device + held.device, available.host + held.host};
  }
  const Bytes own = created.footprint().WhenFull();
  const bool on_device = own.device > 0 && wanted.device > available.device;
  if (!on_device && (own.host == 0 || wanted.host <= available.host)) return "";

  const auto size = [&](const Bytes& bytes) {
    return BytesText(on_device ? bytes.device : bytes.host);
  };
  const bool on_gpu = on_device && !backend.is_host();
  return absl::StrFormat(
      "table '%s' takes %s of the shard's %s memory when full, and all of the shard's tables %s, "
      "but there is room for only %s. Lookups and updates of new ids will fail once that is used. "
      "Lower the capacity of the keyed tables%s, or use more shards",
      created.name(), size(own), on_gpu ? "GPU" : "host", size(wanted), size(available),
      on_gpu ? ", set or lower gpu_budget_bytes" : "");
}

}  // namespace embedshard::server
