#include "server/checkpoint/snapshot.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "base/status_macros.h"
#include "server/storage/bits.h"
#include "server/storage/fatal.h"
#include "wire/stored/data_file.h"
#include "wire/stored/manifest.h"

namespace embedshard::server {
namespace {

using kernels::Memory;

// With the crates, that leaves a snapshot within 1 GiB of a GPU.
constexpr int64_t kMostDirectoryBytesOnGpu = int64_t{320} << 20;
constexpr int64_t kBytesPerKey = sizeof(int64_t) + sizeof(kernels::SlotUsage);

// Enqueues a copy of `count` values to `room`, which then points past it.
template <typename T>
T* CopyTo(std::byte*& room, const T* from, int64_t count, std::vector<kernels::BlockCopy>& copies) {
  if (from == nullptr) return nullptr;
  const int64_t bytes = count * int64_t{sizeof(T)};
  if (bytes > 0) copies.push_back({from, room, bytes});
  return reinterpret_cast<T*>(std::exchange(room, room + bytes));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Snapshot>> Snapshot::Take(Shard& shard,
                                                         std::span<const SharedTable> tables,
                                                         bool incremental, int64_t budget) {
  std::unique_ptr<Snapshot> snapshot(new Snapshot(shard));
  for (const SharedTable& table : tables) {
    for (const auto& partition : table->partitions) snapshot->tables_.push_back({partition, table});
  }
  ES_RETURN_IF_ERROR(snapshot->Hold([&](wire::Work& work) {
    for (Table& table : snapshot->tables_) {
      TablePartition& partition = *table.partition;
      const Storage& storage = partition.storage();
      table.step = partition.counters().step;
      table.changed = partition.counters().changed;
      table.rows = partition.counters().rows;
      table.candidates = storage.candidates ? storage.candidates->live() : 0;
      table.changes_only = incremental && storage.changes;
    }
    if (budget == 0) return absl::OkStatus();
    const absl::Status room = snapshot->Allocate(std::min(budget, kernels::FreeHostBytes() / 2));
    if (!absl::IsResourceExhausted(room)) return room.ok() ? snapshot->Cut(work) : room;
    Log(Level::kWarning, "updates will wait for the whole of this save", room);
    snapshot->bits_ = {};
    snapshot->directories_ = {};
    snapshot->staging_ = {};
    return absl::OkStatus();
  }));
  return snapshot;
}

absl::Status Snapshot::Hold(absl::FunctionRef<absl::Status(wire::Work&)> use) {
  std::vector<std::shared_ptr<TablePartition>> partitions;
  for (const Table& table : tables_) partitions.push_back(table.partition);
  Timing timing;
  return shard_.Hold(partitions, timing, use);
}

absl::Status Snapshot::Allocate(int64_t budget) {
  int64_t words = 0;
  int64_t directory_bytes = 0;
  int64_t row_bytes = 0;
  for (const Table& table : tables_) {
    TablePartition& partition = *table.partition;
    const int64_t slots = RosterOf(partition, Listed::kRows).slots;
    words += WordsOf(slots) * (partition.changes() != nullptr ? 2 : 1);
    row_bytes += table.rows * (int64_t{sizeof(int64_t)} + BytesPerRow(partition.definition()));
    if (!partition.keyed()) continue;
    directory_bytes += (slots + RosterOf(partition, Listed::kCandidates).slots) * kBytesPerKey;
  }
  kernels::Backend& backend = shard_.backend();
  const bool on_host = backend.is_host() || directory_bytes > kMostDirectoryBytesOnGpu;
  const int64_t left = budget - (on_host ? directory_bytes : 0);
  if (left < RowsAside::kLeastBudget) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a snapshot wants at least ", budget - left + RowsAside::kLeastBudget, " bytes, and has ",
        budget, ": --max_snapshot_bytes, or half of the free host memory"));
  }
  ES_ASSIGN_OR_RETURN(bits_, backend.Allocate(words * sizeof(uint32_t), Memory::kDevice));
  ES_ASSIGN_OR_RETURN(
      directories_, backend.Allocate(directory_bytes, on_host ? Memory::kPinned : Memory::kDevice));
  if (!backend.is_host()) {
    ES_ASSIGN_OR_RETURN(
        staging_,
        backend.Allocate(std::min(kHeaderRoom + row_bytes, kLargestFileBytes), Memory::kDevice));
  }
  ES_ASSIGN_OR_RETURN(aside_, RowsAside::Open(shard_.pools(), left, row_bytes));
  return absl::OkStatus();
}

absl::Status Snapshot::Cut(wire::Work& work) {
  kernels::Backend& backend = work.backend();
  std::byte* bits = bits_.data();
  std::byte* keys = directories_.data();
  std::vector<kernels::BlockCopy> copies;
  const auto copy_of = [&](const Roster& own) {
    return Roster{.slots = own.slots,
                  .ids = CopyTo(keys, own.ids, own.slots, copies),
                  .usage = CopyTo(keys, own.usage, own.slots, copies)};
  };
  for (Table& table : tables_) {
    const Roster own = RosterOf(*table.partition, Listed::kChangedRows);
    table.cut = {static_cast<size_t>(&table - tables_.data()), copy_of(own),
                 reinterpret_cast<uint32_t*>(bits), aside_.get()};
    bits += WordsOf(own.slots) * sizeof(uint32_t);
    table.earlier_changes = CopyTo(bits, own.only, WordsOf(own.slots), copies);
    if (table.changes_only) table.cut.rows.only = table.earlier_changes;
    table.candidate_roster = copy_of(RosterOf(*table.partition, Listed::kCandidates));
  }
  ES_RETURN_IF_ERROR(
      backend.Run({{kernels::FillBytes{bits_.data(), static_cast<int64_t>(bits_.size())}}}));
  ES_RETURN_IF_ERROR(backend.CopyBlocks(copies));

  live_ = true;
  for (Table& table : tables_) {
    table.partition->set_cut(&table.cut);
    // A table that has no room to track its changes is saved whole the next time.
    const absl::Status tracked = table.partition->TrackChanges(backend);
    if (!absl::IsResourceExhausted(tracked)) ES_RETURN_IF_ERROR(Fatal(tracked));
  }
  if (!tables_.empty()) shard_.SetRowsAside(tables_[0].partition->space(), aside_);
  return absl::OkStatus();
}

absl::StatusOr<Listing> Snapshot::List(const Table& table, Listed listed, int64_t cursor,
                                       int64_t limit) const {
  TablePartition& partition = *table.partition;
  if (live_) {
    Roster roster = listed == Listed::kCandidates ? table.candidate_roster : table.cut.rows;
    if (listed != Listed::kChangedRows) roster.only = nullptr;
    return ListIds(partition, roster, cursor, limit, shard_.backend());
  }
  absl::StatusOr<Listing> listing;
  Timing timing;
  ES_RETURN_IF_ERROR(shard_.Hold({&table.partition, 1}, timing, [&](wire::Work& work) {
    listing = ListIds(partition, RosterOf(partition, listed), cursor, limit, work.backend());
    return listing.status();
  }));
  return listing;
}

void Snapshot::EndReading() {
  if (aside_ == nullptr) return;
  aside_->End(absl::OkStatus());
  if (!tables_.empty()) shard_.SetRowsAside(tables_[0].partition->space(), nullptr);
  // If the device has failed, no op will look at the cuts again.
  Hold([&](wire::Work& /*work*/) {
    for (const Table& table : tables_) table.partition->set_cut(nullptr);
    return absl::OkStatus();
  }).IgnoreError();
  aside_.reset();
  staging_ = {};
  directories_ = {};
}

absl::Status Snapshot::BecomeBase() {
  is_base_ = true;
  if (live_) return absl::OkStatus();
  return Hold([&](wire::Work& work) {
    for (const Table& table : tables_) {
      ES_RETURN_IF_ERROR(table.partition->TrackChanges(work.backend()));
    }
    return absl::OkStatus();
  });
}

Snapshot::~Snapshot() {
  EndReading();
  if (!live_ || is_base_) return;
  Hold([&](wire::Work& work) {
    std::vector<kernels::Operation> merges;
    for (const Table& table : tables_) {
      const kernels::Region* const changes = table.partition->changes();
      if (table.earlier_changes == nullptr || changes == nullptr) {
        table.partition->ForgetChanges();
        continue;
      }
      merges.emplace_back(kernels::MergeBits{table.earlier_changes, changes->data<uint32_t>(),
                                             WordsOf(table.cut.rows.slots)});
    }
    return Fatal(work.backend().Run(merges));
  }).IgnoreError();
}

}  // namespace embedshard::server
