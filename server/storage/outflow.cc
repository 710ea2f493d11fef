#include "server/storage/outflow.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/status_macros.h"
#include "server/storage/bits.h"

namespace embedshard::server {
namespace {

// Words that are read from the device at a time.
constexpr int64_t kWindow = 1 << 15;

// `slots` is in memory that the device can reach. Waits for the device.
absl::StatusOr<std::span<const kernels::SlotRecord>> ReadSlots(const Directory& directory,
                                                               IndexView slots, wire::Work& work) {
  ES_ASSIGN_OR_RETURN(const auto records, work.Pinned<kernels::SlotRecord>(slots.size()));
  ES_RETURN_IF_ERROR(
      work.backend().Run({{kernels::ReadSlots{directory.view(), slots, records.data()}}}));
  ES_RETURN_IF_ERROR(work.backend().Wait());
  return records;
}

// Leaves out the slots that have no id.
absl::Status Describe(TablePartition& table, std::span<const int64_t> slots, wire::Work& work,
                      Listing& listing) {
  if (!table.keyed()) {
    for (const int64_t slot : slots) {
      const int64_t id = table.placement().IdOf(table.partition(), slot);
      if (id >= table.definition().rows) continue;
      listing.ids.push_back(id);
      listing.slots.push_back(slot);
    }
    return absl::OkStatus();
  }
  ES_ASSIGN_OR_RETURN(const std::span<int64_t> pinned, work.Pinned<int64_t>(slots.size()));
  std::ranges::copy(slots, pinned.begin());
  ES_ASSIGN_OR_RETURN(const auto records,
                      ReadSlots(*table.storage().keys, {pinned.data(), std::ssize(pinned)}, work));
  for (const auto& [id, usage, slot] : records) {
    if (usage.uses == 0) continue;
    listing.ids.push_back(id);
    listing.slots.push_back(slot);
    listing.stamps.push_back(usage.stamp);
    listing.uses.push_back(usage.uses - 1);
  }
  return absl::OkStatus();
}

}  // namespace

Outflow::Outflow(TablePartition& table, Listener listener, std::unique_ptr<kernels::Region> bits)
    : table_(table),
      listener_(std::move(listener)),
      bits_(std::move(bits)),
      row_bytes_(table.footprint().row_bytes + kIdBytes * (table.keyed() ? 2 : 1)),
      words_(WordsOf(table.slots())),
      marked_(32 * words_) {}

absl::StatusOr<std::unique_ptr<Outflow>> Outflow::Open(TablePartition& table, Listener listener,
                                                       kernels::Backend& backend) {
  std::unique_ptr<Outflow> outflow(
      new Outflow(table, std::move(listener), backend.NewRegion(kernels::Memory::kDevice)));
  kernels::Region& bits = *outflow->bits_;
  ES_RETURN_IF_ERROR(GrowBits(bits, table.slots(), backend));
  ES_RETURN_IF_ERROR(
      Fatal(backend.Run({{kernels::FillBytes{bits.data(), 4 * outflow->words_, /*ones=*/true}}})));
  ES_RETURN_IF_ERROR(Fatal(backend.Wait()));
  return outflow;
}

absl::StatusOr<Listing> Outflow::Take(int64_t limit, wire::Work& work) {
  uint32_t* const bits = bits_->data<uint32_t>();
  const int64_t first = cursor_;
  const int64_t end = table_.slots();
  std::vector<int64_t> slots;
  std::vector<uint32_t> window;
  const auto goes_on = [&] { return marked_ > 0 && cursor_ < words_ && std::ssize(slots) < limit; };
  while (goes_on()) {
    window.resize(std::min(kWindow, words_ - cursor_));
    ES_RETURN_IF_ERROR(work.backend().CopyNow(bits + cursor_, window.data(), 4 * window.size()));
    for (auto word = window.begin(); word != window.end() && goes_on(); ++word, ++cursor_) {
      marked_ -= std::popcount(*word);
      for (uint32_t rest = *word; rest != 0; rest &= rest - 1) {
        const int64_t slot = 32 * cursor_ + std::countr_zero(rest);
        if (slot < end) slots.push_back(slot);
      }
    }
  }
  ES_RETURN_IF_ERROR(
      work.backend().Run({{kernels::FillBytes{bits + first, 4 * (cursor_ - first)}}}));
  if (cursor_ == words_ || marked_ == 0) cursor_ = 0;
  Listing listing{.next = cursor_};
  if (!slots.empty()) ES_RETURN_IF_ERROR(Describe(table_, slots, work, listing));
  return listing;
}

std::vector<int64_t> Outflow::TakeGone() {
  std::vector<int64_t> gone = std::exchange(gone_, {});
  std::ranges::sort(gone);
  gone.erase(std::ranges::unique(gone).begin(), gone.end());
  return gone;
}

absl::Status Outflow::Absorb(const absl::Status& status) const {
  if (!status.ok()) listener_(status);
  return absl::IsInternal(status) ? status : absl::OkStatus();
}

absl::Status Outflow::Mark(std::span<const RowLists> tables, wire::Work& work) {
  ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(tables.size()));
  std::vector<kernels::Operation> marks;
  for (size_t i = 0; i < tables.size(); ++i) {
    const int64_t slots = tables[i].table->slots();
    Outflow& own = *tables[i].table->outflow();
    if (WordsOf(slots) > own.words_) {
      ES_RETURN_IF_ERROR(work.backend().Wait());
      ES_RETURN_IF_ERROR(GrowBits(*own.bits_, slots, work.backend()));
      own.words_ = WordsOf(slots);
    }
    for (const IndexView& rows : tables[i].lists) {
      marks.emplace_back(
          kernels::MarkRows{rows, own.bits_->data<uint32_t>(), counters.on_device + i});
    }
  }
  ES_RETURN_IF_ERROR(work.backend().Run(marks));
  ES_RETURN_IF_ERROR(work.Read(counters));
  for (size_t i = 0; i < tables.size(); ++i) {
    Outflow& own = *tables[i].table->outflow();
    own.marked_ += counters.values[i];
    own.listener_(counters.values[i] * own.row_bytes_);
  }
  return absl::OkStatus();
}

absl::Status Outflow::NoteChanged(std::span<const RowLists> tables, wire::Work& work) {
  if (tables.empty()) return absl::OkStatus();
  return tables[0].table->outflow()->Absorb(Mark(tables, work));
}

absl::Status Outflow::NoteFreed(int64_t count, wire::Work& work) {
  if (count == 0) return absl::OkStatus();
  const Directory& keys = *table_.storage().keys;
  const kernels::DirectoryView view = keys.view();
  const auto records = ReadSlots(keys, {view.free_slots + view.free_count - count, count}, work);
  if (!records.ok()) return Absorb(records.status());
  for (const kernels::SlotRecord& record : *records) gone_.push_back(record.id);
  listener_(count * kIdBytes);
  return absl::OkStatus();
}

}  // namespace embedshard::server
