#include "server/storage/table_partition.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/storage/fatal.h"

namespace embedshard::server {
namespace {

using kernels::Memory;

// Of a keyed table: the ids that wait for admission are an eighth of its rows, or at least this.
constexpr int64_t kLeastCandidates = 65536;
// A directory's index needs an empty entry, and a region grows best from a small start.
constexpr int64_t kFirstSlots = 4;

// A hash spreads ids only nearly evenly. Six standard deviations more let a table that refuses
// take its whole capacity.
int64_t ShareOf(const TableDefinition& definition, const kernels::Placement& placement) {
  const int64_t share = placement.RowsPerPartition(definition.most_rows());
  if (!definition.may_refuse() || placement.partitions == 1) return share;
  return share + std::lround(6 * std::sqrt(share));
}

int64_t MostCandidates(int64_t rows) { return std::max(rows / 8, kLeastCandidates); }

int64_t BitBytes(int64_t bits) { return (bits + 31) / 32 * 4; }

}  // namespace

TablePartition::TablePartition(Namespace space, TableDefinition definition, uint64_t instance,
                               ShardId shard, bool on_gpu)
    : space_(std::move(space)),
      definition_(std::move(definition)),
      instance_(instance),
      shard_(shard),
      layout_(TableLayout::Of(definition_, shard.count)) {
  definition_.sharding = ResolveSharding(definition_);
  if (!has_rows()) return;
  keyed_ = definition_.keys.has_value();
  local_rows_ = ShareOf(definition_, layout_.placement);
  if (!on_gpu || !definition_.gpu_budget_bytes) return;
  const int64_t budget = *definition_.gpu_budget_bytes / layout_.placement.partitions;
  if (budget < local_rows_ * BytesPerRow(definition_)) {
    cache_rows_ = budget / (BytesPerRow(definition_) + Directory::kBytesPerSlot);
  }
}

std::optional<int64_t> TablePartition::padding() const {
  const std::optional<int64_t> id = definition_.padding_id;
  if (!id || layout_.ShardOf(*id) != shard_.index) return std::nullopt;
  return layout_.placement.RowOf(*id);
}

TablePartition::Bytes TablePartition::BytesFor(int64_t keys, int64_t candidates) const {
  const int64_t rows = keyed() ? keys : local_rows_;
  const int64_t index = keyed() ? (keys + candidates) * Directory::kBytesPerSlot : 0;
  const int64_t row_bytes = BytesPerRow(definition_);
  if (!cached()) return {.device = index + rows * row_bytes};
  return {index + std::min(rows, *cache_rows_) * (row_bytes + Directory::kBytesPerSlot),
          rows * row_bytes};
}

TablePartition::Bytes TablePartition::BytesWhenFull() const {
  const bool counts = keyed() && definition_.keys->admit_after > 1;
  return BytesFor(local_rows_, counts ? MostCandidates(local_rows_) : 0);
}

absl::Status TablePartition::Allocate(kernels::Backend& backend, bool initialize) {
  if (local_rows_ > most_local_rows()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a shard would hold %d rows, want at most %d; use more shards", local_rows_,
                        most_local_rows()));
  }
  published_ = false;
  // NOLINTBEGIN(modernize-make-unique): a Directory cannot be moved into place.
  storage_.reset(
      new Storage{RowArrays(definition_, backend, cached() ? Memory::kPinned : Memory::kDevice)});
  if (cached()) {
    storage_->cache.reset(new Cache{Directory(backend, *cache_rows_),
                                    RowArrays(definition_, backend, Memory::kDevice)});
    ES_RETURN_IF_ERROR(GrowCache(kFirstSlots, backend));
  }
  // NOLINTEND(modernize-make-unique)
  if (keyed()) {
    storage_->keys.emplace(backend, local_rows_);
    ES_RETURN_IF_ERROR(GrowKeys(kFirstSlots, backend));
    if (definition_.keys->admit_after == 1) return absl::OkStatus();
    storage_->candidates.emplace(backend, MostCandidates(local_rows_));
    return storage_->candidates->Grow(kFirstSlots);
  }

  ES_RETURN_IF_ERROR(storage_->rows.Grow(local_rows_));
  kernels::TableView view = fixed_view_ = Describe();
  fixed_view_.padding_row = padding().value_or(kernels::kNoPadding);
  storage_->rows.Describe(view);
  view.ids.rows = nullptr;
  return backend.Initialize(view, initialize ? definition_.init : Initializer::Constant(0));
}

kernels::TableView TablePartition::Describe() const {
  kernels::TableView view{.optimizer = definition_.optimizer,
                          .key = kernels::TableKey(name(), definition_.seed),
                          .ids = {layout_.placement, partition()}};
  storage_->slots().Describe(view);
  if (storage_->cache) view.ids.rows = storage_->cache->directory.view().index.ids;
  if (storage_->keys) view.ids.keys = storage_->keys->view().index.ids;
  return view;
}

absl::Status TablePartition::GrowKeys(int64_t rows, kernels::Backend& backend) {
  if (rows <= storage_->keys->slots()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(backend.Wait());
  ES_RETURN_IF_ERROR(storage_->rows.Grow(rows));
  if (storage_->changes) ES_RETURN_IF_ERROR(GrowChanges(rows, backend));
  return storage_->keys->Grow(rows);
}

absl::Status TablePartition::GrowCache(int64_t slots, kernels::Backend& backend) {
  if (slots <= storage_->cache->directory.slots()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(backend.Wait());
  ES_RETURN_IF_ERROR(storage_->cache->slots.Grow(slots));
  return storage_->cache->directory.Grow(slots);
}

absl::Status TablePartition::GrowChanges(int64_t rows, kernels::Backend& backend) {
  kernels::Region& bits = *storage_->changes;
  const auto before = static_cast<int64_t>(bits.size());
  ES_RETURN_IF_ERROR(bits.Grow(BitBytes(rows)));
  return Fatal(backend.Run(
      {{kernels::FillBytes{bits.data() + before, static_cast<int64_t>(bits.size()) - before}}}));
}

absl::Status TablePartition::TrackChanges(kernels::Backend& backend) {
  if (const kernels::Region* const bits = changes()) {
    return Fatal(
        backend.Run({{kernels::FillBytes{bits->data(), static_cast<int64_t>(bits->size())}}}));
  }
  storage_->changes = backend.NewRegion(Memory::kDevice);
  tracked_ = true;
  published_ = false;
  absl::Status status = GrowChanges(keyed() ? storage_->keys->slots() : local_rows_, backend);
  if (!status.ok()) ForgetChanges();
  return status;
}

void TablePartition::ForgetChanges() {
  storage_->changes.reset();
  tracked_ = published_ = false;
}

void TablePartition::PublishSizes() {
  published_ = true;
  const Storage& storage = *storage_;
  int64_t index_bytes = storage.changes ? static_cast<int64_t>(storage.changes->size()) : 0;
  if (storage.keys) index_bytes += storage.keys->bytes();
  if (storage.candidates) index_bytes += storage.candidates->bytes();
  if (storage.cache) index_bytes += storage.cache->directory.bytes();
  counters_.rows = storage.keys ? storage.keys->live() : local_rows_;
  counters_.weight_bytes = storage.slots().weight_bytes();
  counters_.state_bytes = storage.slots().bytes() - storage.slots().weight_bytes();
  counters_.index_bytes = index_bytes;
  counters_.host_bytes = storage.cache ? storage.rows.bytes() : 0;
}

}  // namespace embedshard::server
