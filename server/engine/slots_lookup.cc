// The members of Slots that read rows.
#include <algorithm>

#include "base/status_macros.h"
#include "server/engine/slots.h"

namespace embedshard::server {
namespace {

// A right guess hides the host's turn between the search and the lookup, and a wrong one wastes a
// lookup. After so many without a new id, the next is unlikely to have one.
constexpr int64_t kCalmLookups = 8;

}  // namespace

bool Slots::ExpectsNoNewIds() const {
  return std::ranges::all_of(mapped_, [](const Mapped& mapped) {
    TablePartition& table = *mapped.member->table;
    return !table.cached() && !table.padding() &&
           table.counters().lookups_since_key_miss >= kCalmLookups;
  });
}

absl::Status Slots::LookUp(std::span<const MatrixView> outputs) {
  const auto look_up = [&]() -> absl::Status {
    ES_ASSIGN_OR_RETURN(const Batch::Views located, ForLookup());
    return work_.backend().Lookup(located.get(), outputs);
  };
  // In a guess, a missing id reads the first slot.
  ES_ASSIGN_OR_RETURN(const bool done, FindRows(look_up));
  if (done) return absl::OkStatus();
  ES_RETURN_IF_ERROR(FillSlots());
  return look_up();
}

absl::StatusOr<Batch::Views> Slots::ForLookup() {
  Batch::Views batch(batch_);
  if (mapped_.empty()) return batch;

  std::vector<int32_t*> slots(mapped_.size());
  kernels::Carving carving;
  for (size_t i = 0; i < mapped_.size(); ++i) carving.Add(slots[i], mapped_[i].member->id_count);
  ES_RETURN_IF_ERROR(work_.Borrow(carving));
  std::vector<kernels::Operation> maps;
  for (size_t i = 0; i < mapped_.size(); ++i) {
    const Batch::Member& member = *mapped_[i].member;
    // Only the device knows the padding's slot. In a bag, where it is not read, it gets the number
    // after the last.
    kernels::TableView& table = batch.tables()[&member - batch_.members().data()];
    table.padding_row = member.padding_place.present ? table.weights.rows : kernels::kNoPadding;
    batch_.Rename(member, slots[i], batch.features());
    int64_t first = 0;
    for (const int32_t f : member.features) {
      const kernels::Feature& feature = batch.features()[f];
      maps.emplace_back(kernels::MapIds{
          .from = {member.inverse + first, feature.ids.size()},
          .to = slots[i] + first,
          .values = mapped_[i].slots(),
          .special = feature.pooling != Pooling::kNone ? member.padding_place : MaybeId(),
          .substitute = table.padding_row});
      first += feature.ids.size();
    }
  }
  ES_RETURN_IF_ERROR(work_.backend().Run(maps));
  return batch;
}

}  // namespace embedshard::server
