#include "server/storage/table_cut.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"

namespace embedshard::server {
namespace {

constexpr int64_t kAlignment = 16;
constexpr int64_t kMostArrays = 4;  // Ids, weights and two of state.
// Keeps a piece of narrow rows within a file.
constexpr int64_t kMostRowsInAPiece = 1 << 17;

int64_t Aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// Overwrites what has been copied from host memory with the rows that a cache has.
absl::Status GatherCached(const Gathering& gathering, wire::Work& work) {
  const Cache& cache = *gathering.table->storage().cache;
  kernels::FindPresent find{cache.directory.view().index, gathering.rows};
  kernels::Carving carving;
  carving.Add(find.slots, gathering.rows.size());
  carving.Add(find.places, gathering.rows.size());
  ES_RETURN_IF_ERROR(work.Borrow(carving));
  ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(1));
  find.found = counters.on_device;
  ES_RETURN_IF_ERROR(work.backend().Run({{find}}));
  ES_RETURN_IF_ERROR(work.Read(counters));
  const int64_t found = counters.values[0];
  if (found == 0) return absl::OkStatus();
  std::vector<kernels::RowCopy> copies;
  for (const RowField field : FieldsOf(gathering.table->definition())) {
    copies.push_back({cache.slots.View(field),
                      gathering.fields[copies.size()],
                      {find.slots, found},
                      {find.places, found}});
  }
  return work.backend().CopyRows(copies);
}

// Fills crates, one after another.
class CratePacker {
 public:
  CratePacker(RowsAside& aside, wire::Work& work) : aside_(aside), work_(work) {}

  absl::Status Add(TablePartition& table, const Claimed& claimed) {
    for (int64_t first = 0; first < claimed.count;) {
      const int64_t rows =
          std::min({claimed.count - first, kMostRowsInAPiece,
                    RowBlock::RowsIn(table.definition(), crate_.room - crate_.used)});
      if (rows == 0) {
        ES_RETURN_IF_ERROR(Flush());
        ES_ASSIGN_OR_RETURN(crate_, aside_.Borrow());
        continue;
      }
      RowBlock block(table.definition(), rows, crate_.data + crate_.used);
      ids_.push_back({claimed.ids + first, block.ids, rows * int64_t{sizeof(int64_t)}});
      gatherings_.push_back({&table, {claimed.rows + first, rows}, std::move(block.fields)});
      crate_.pieces.push_back({table.cut()->number, rows, crate_.used});
      crate_.used += block.bytes;
      first += rows;
    }
    return absl::OkStatus();
  }

  absl::Status Flush() {
    if (crate_.pieces.empty()) return absl::OkStatus();
    ES_RETURN_IF_ERROR(work_.backend().CopyBlocks(std::exchange(ids_, {})));
    ES_RETURN_IF_ERROR(GatherRows(std::exchange(gatherings_, {}), work_));
    ES_RETURN_IF_ERROR(work_.backend().Wait());
    aside_.Send(std::exchange(crate_, {}));
    return absl::OkStatus();
  }

 private:
  RowsAside& aside_;
  wire::Work& work_;
  RowsAside::Crate crate_;
  std::vector<kernels::BlockCopy> ids_;
  std::vector<Gathering> gatherings_;
};

absl::Status ClaimAndPack(std::span<const RowLists> tables, RowsAside& aside, wire::Work& work) {
  ES_ASSIGN_OR_RETURN(const std::vector<Claimed> claims, Claim(tables, work));
  CratePacker packer(aside, work);
  for (size_t i = 0; i < tables.size(); ++i) {
    ES_RETURN_IF_ERROR(packer.Add(*tables[i].table, claims[i]));
  }
  return packer.Flush();
}

}  // namespace

RowBlock::RowBlock(const TableDefinition& definition, int64_t rows, std::byte* memory)
    : ids(reinterpret_cast<int64_t*>(memory)), bytes(Aligned(rows * int64_t{sizeof(int64_t)})) {
  for (const RowField field : FieldsOf(definition)) {
    const FieldShape shape = *ShapeOf(field, definition);
    fields.push_back({memory + bytes, shape.dtype, rows, shape.width});
    bytes += Aligned(rows * shape.RowBytes());
  }
}

int64_t RowBlock::RowsIn(const TableDefinition& definition, int64_t bytes) {
  return std::max<int64_t>(bytes - kMostArrays * kAlignment, 0) /
         (int64_t{sizeof(int64_t)} + BytesPerRow(definition));
}

absl::StatusOr<std::vector<Claimed>> Claim(std::span<const RowLists> tables, wire::Work& work) {
  std::vector<Claimed> claims(tables.size());
  kernels::Carving carving;
  for (size_t i = 0; i < tables.size(); ++i) {
    int64_t most = 0;
    for (const IndexView& list : tables[i].lists) most += list.size();
    most = std::min(most, tables[i].table->cut()->rows.slots);
    carving.Add(claims[i].rows, most);
    carving.Add(claims[i].ids, most);
  }
  ES_RETURN_IF_ERROR(work.Borrow(carving));
  ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(tables.size()));
  std::vector<kernels::Operation> operations;
  for (size_t i = 0; i < tables.size(); ++i) {
    const TablePartition& table = *tables[i].table;
    const TableCut& cut = *table.cut();
    for (const IndexView& list : tables[i].lists) {
      operations.emplace_back(kernels::ClaimRows{list, cut.claimed, cut.rows.slots, cut.rows.only,
                                                 cut.rows.ids, cut.rows.usage, table.placement(),
                                                 table.partition(), counters.on_device + i,
                                                 claims[i].rows, claims[i].ids});
    }
  }
  ES_RETURN_IF_ERROR(work.backend().Run(operations));
  ES_RETURN_IF_ERROR(work.Read(counters));
  for (size_t i = 0; i < tables.size(); ++i) claims[i].count = counters.values[i];
  return claims;
}

absl::Status GatherRows(std::span<const Gathering> gatherings, wire::Work& work) {
  std::vector<kernels::RowCopy> copies;
  for (const auto& [table, rows, fields] : gatherings) {
    auto to = fields.begin();
    for (const RowField field : FieldsOf(table->definition())) {
      copies.push_back({table->storage().rows.View(field), *to++, rows});
    }
  }
  ES_RETURN_IF_ERROR(work.backend().CopyRows(copies));
  for (const Gathering& gathering : gatherings) {
    if (gathering.table->cached()) ES_RETURN_IF_ERROR(GatherCached(gathering, work));
  }
  return absl::OkStatus();
}

absl::Status SetAside(std::span<const RowLists> tables, wire::Work& work) {
  if (tables.empty()) return absl::OkStatus();
  RowsAside& aside = *tables[0].table->cut()->aside;
  if (aside.ended()) return absl::OkStatus();
  const absl::Status status = ClaimAndPack(tables, aside, work);
  if (!status.ok()) aside.End(status);
  return absl::IsInternal(status) ? status : absl::OkStatus();
}

}  // namespace embedshard::server
