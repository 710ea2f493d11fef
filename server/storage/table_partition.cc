#include "server/storage/table_partition.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "server/storage/bits.h"
#include "server/storage/fatal.h"

namespace embedshard::server {
namespace {

using kernels::Memory;

// A directory's index needs an empty entry, and a region grows best from a small start.
constexpr int64_t kFirstSlots = 4;

Traffic CountsOf(const TablePartition::Counters& counters) {
  return {static_cast<double>(counters.ids_looked_up + counters.ids_updated),
          static_cast<double>(counters.rows_passed)};
}

}  // namespace

TablePartition::TablePartition(Namespace space, TableDefinition definition, uint64_t instance,
                               kernels::Placement placement, std::optional<int32_t> partition,
                               bool on_gpu)
    : space_(std::move(space)),
      definition_(std::move(definition)),
      instance_(instance),
      placement_(placement),
      partition_(partition),
      footprint_(partition ? Footprint::Of(definition_, placement.partitions, on_gpu)
                           : Footprint()) {
  definition_.sharding = ResolveSharding(definition_);
}

std::optional<int64_t> TablePartition::padding() const {
  const std::optional<int64_t> id = definition_.padding_id;
  if (!id || placement_.PartitionOf(*id) != partition_) return std::nullopt;
  return placement_.RowOf(*id);
}

Traffic TablePartition::traffic() const {
  const Traffic now = CountsOf(counters_);
  const MutexLock lock(mutex_);
  const double seconds = Seconds(Clock::now() - measured_since_);
  return {(now.ids - earlier_.ids) / seconds, (now.rows - earlier_.rows) / seconds};
}

void TablePartition::RestartTraffic() {
  const MutexLock lock(mutex_);
  earlier_ = CountsOf(counters_);
  measured_since_ = Clock::now();
}

int64_t TablePartition::rows_with_ids() const {
  const int64_t rows = local_rows();
  return rows > 0 && placement_.IdOf(partition(), rows - 1) >= definition_.rows ? rows - 1 : rows;
}

absl::Status TablePartition::CheckRowCount() const {
  if (local_rows() <= footprint_.most_rows()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("a shard would hold %d rows, want at most %d; use more shards", local_rows(),
                      footprint_.most_rows()));
}

absl::StatusOr<std::unique_ptr<Storage>> TablePartition::NewStorage(
    kernels::Backend& backend) const {
  ES_RETURN_IF_ERROR(CheckRowCount());
  // NOLINTBEGIN(modernize-make-unique): a Directory cannot be moved into place.
  std::unique_ptr<Storage> storage(
      new Storage{RowArrays(definition_, backend, cached() ? Memory::kPinned : Memory::kDevice)});
  if (!cached()) return storage;
  storage->cache.reset(new Cache{Directory(backend, *footprint_.cache_rows),
                                 RowArrays(definition_, backend, Memory::kDevice)});
  // NOLINTEND(modernize-make-unique)
  ES_RETURN_IF_ERROR(storage->cache->slots.Grow(kFirstSlots));
  ES_RETURN_IF_ERROR(storage->cache->directory.Grow(kFirstSlots));
  return storage;
}

void TablePartition::FixView() {
  fixed_view_ = Describe();
  fixed_view_.padding_row = padding().value_or(kernels::kNoPadding);
}

absl::Status TablePartition::Allocate(kernels::Backend& backend, bool initialize) {
  published_ = false;
  ES_ASSIGN_OR_RETURN(storage_, NewStorage(backend));
  if (keyed()) {
    storage_->keys.emplace(backend, local_rows());
    ES_RETURN_IF_ERROR(GrowKeys(kFirstSlots, backend));
    if (definition_.keys->admit_after == 1) return absl::OkStatus();
    storage_->candidates.emplace(backend, footprint_.most_candidates);
    return storage_->candidates->Grow(kFirstSlots);
  }

  ES_RETURN_IF_ERROR(storage_->rows.Grow(local_rows()));
  FixView();
  if (arriving_) return absl::OkStatus();
  kernels::TableView view = Describe();
  storage_->rows.Describe(view);
  view.ids.rows = nullptr;
  return backend.Initialize(view, initialize ? definition_.init : Initializer::Constant(0));
}

kernels::TableView TablePartition::Describe() const {
  kernels::TableView view{.optimizer = definition_.optimizer,
                          .key = kernels::TableKey(name(), definition_.seed),
                          .ids = {placement_, partition()}};
  storage_->slots().Describe(view);
  if (storage_->cache) view.ids.rows = storage_->cache->directory.view().index.ids;
  if (storage_->keys) view.ids.keys = storage_->keys->view().index.ids;
  return view;
}

absl::Status TablePartition::GrowKeys(int64_t rows, kernels::Backend& backend) {
  if (rows <= storage_->keys->slots()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(backend.Wait());
  ES_RETURN_IF_ERROR(storage_->rows.Grow(rows));
  if (storage_->changes) ES_RETURN_IF_ERROR(GrowBits(*storage_->changes, rows, backend));
  return storage_->keys->Grow(rows);
}

absl::Status TablePartition::GrowCache(int64_t slots, kernels::Backend& backend) {
  if (slots <= storage_->cache->directory.slots()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(backend.Wait());
  ES_RETURN_IF_ERROR(storage_->cache->slots.Grow(slots));
  return storage_->cache->directory.Grow(slots);
}

absl::Status TablePartition::TrackChanges(kernels::Backend& backend) {
  if (const kernels::Region* const bits = changes()) {
    return Fatal(
        backend.Run({{kernels::FillBytes{bits->data(), static_cast<int64_t>(bits->size())}}}));
  }
  storage_->changes = backend.NewRegion(Memory::kDevice);
  tracked_ = true;
  published_ = false;
  absl::Status status = GrowBits(*storage_->changes, slots(), backend);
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
  counters_.rows = storage.keys ? storage.keys->live() : local_rows();
  counters_.weight_bytes = storage.slots().weight_bytes();
  counters_.state_bytes = storage.slots().bytes() - storage.slots().weight_bytes();
  counters_.index_bytes = index_bytes;
  counters_.host_bytes = storage.cache ? storage.rows.bytes() : 0;
}

}  // namespace embedshard::server
