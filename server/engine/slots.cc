#include "server/engine/slots.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>

#include "base/status_macros.h"
#include "server/storage/eviction.h"
#include "server/storage/fatal.h"
#include "server/storage/outflow.h"
#include "server/storage/row_traffic.h"
#include "server/storage/shortlisting.h"
#include "server/storage/table_cut.h"

namespace embedshard::server {
namespace {

using Operations = std::vector<kernels::Operation>;
using Search = Slots::Search;
using TableSearch = Slots::TableSearch;

// What growth leaves for a call to work in: this, and room for its ids and for two payloads.
constexpr int64_t kLeastWorkingBytes = int64_t{32} << 20;
constexpr int64_t kWorkingBytesPerId = 64;

// Takes the slots of an earlier search, if that found all and they still hold.
bool Recall(Search& search) {
  const Batch::Found* const found = search.found;
  if (found == nullptr || !found->all || found->released != search.directory->released()) {
    return false;
  }
  search.slots = found->slots;
  return true;
}

// Enqueues the searches. After a wait, the result holds the number of ids that each has missed.
absl::StatusOr<std::span<const int32_t>> Find(std::span<const TableSearch> searches,
                                              wire::Work& work) {
  if (searches.empty()) return std::span<const int32_t>();
  kernels::Carving carving;
  for (const auto& [table, search] : searches) {
    const int64_t count = search->ids.size();
    carving.Add(search->slots, count);
    carving.Add(search->missing.ids, count);
    carving.Add(search->missing.places, count);
    carving.Add(search->missing.slots, count);
  }
  ES_RETURN_IF_ERROR(work.Borrow(carving));
  ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(searches.size()));
  Operations finds;
  for (const auto& [table, search] : searches) {
    kernels::FindIds find{search->directory->view().index, search->ids, search->slots,
                          search->missing, counters.on_device + finds.size()};
    if (Batch::Found* const found = search->found) {
      find.found = found->slots;
      find.trust_found = std::exchange(found->released, -1) == search->directory->released();
    }
    find.id_count = search->id_count;
    finds.emplace_back(find);
  }
  ES_RETURN_IF_ERROR(work.backend().Run(finds));
  ES_RETURN_IF_ERROR(work.StartRead(counters));
  return counters.values;
}

absl::Status LendToMissing(std::span<const TableSearch> searches, std::span<const int32_t> missed,
                           Growth room, wire::Work& work) {
  Operations loans;
  for (const auto& [table, search] : searches) {
    search->missing_count = missed[loans.size()];
    Directory& directory = *search->directory;
    const int32_t missing = search->missing_count;
    if (Batch::Found* const found = search->found) {
      *found = {found->slots, directory.released(), missing == 0};
    }
    if (missing > 0) {
      ES_RETURN_IF_ERROR(room.Make(*table, directory, missing + search->kept_free, missing));
      ES_RETURN_IF_ERROR(directory.Refresh(missing));
    }
    loans.emplace_back(
        kernels::LendSlots{directory.view(), search->slots, search->missing, missing});
  }
  return work.backend().Run(loans);
}

absl::Status FindAndLend(std::span<const TableSearch> searches, Growth room, wire::Work& work) {
  ES_ASSIGN_OR_RETURN(const auto missed, Find(searches, work));
  ES_RETURN_IF_ERROR(work.backend().Wait());
  return LendToMissing(searches, missed, std::move(room), work);
}

// Admits all, and reports that to the directory.
kernels::InsertIds InsertAll(const Search& search) {
  const kernels::InsertIds insert{search.directory->view(), search.missing, search.missing_count};
  search.directory->Inserted(search.missing_count);
  return insert;
}

kernels::TouchSlots Touch(const Search& search, int64_t now, bool used) {
  return {search.directory->view(), search.slots, search.ids.size(), static_cast<uint32_t>(now),
          used ? 1U : 0U};
}

}  // namespace

IndexView Slots::Mapped::rows() const {
  return keys.directory != nullptr ? IndexView(keys.slots, keys.ids.size()) : member->distinct;
}

kernels::Admission Slots::Mapped::admission(bool of_update) const {
  kernels::Admission admission;
  if (of_update) admission.never = MaybeId::Of(member->table->padding());
  if (candidates.directory == nullptr) return admission;
  admission.candidates = candidates.directory->view().usage;
  admission.candidate_slots = candidates.slots;
  admission.after = static_cast<uint32_t>(member->table->definition().keys->admit_after);
  return admission;
}

Slots::Slots(Batch& batch, Purpose purpose, wire::Work& work)
    : batch_(batch), purpose_(purpose), work_(work) {
  if (!batch.any_mapped()) return;
  for (const Batch::Member& member : batch.members()) {
    if (member.mapped()) mapped_.push_back({&member});
  }
}

Growth Slots::NewGrowth(bool urgent) const {
  int64_t bytes = kLeastWorkingBytes;
  for (const kernels::Feature& feature : batch_.features()) {
    const int64_t dim = batch_.members()[feature.table].table->definition().dim;
    bytes += feature.ids.size() * kWorkingBytesPerId +
             2 * feature.outputs() * dim * int64_t{sizeof(float)};
  }
  return {work_.backend(), bytes, urgent};
}

std::vector<TableSearch> Slots::Unanswered(Search Mapped::* search) {
  std::vector<TableSearch> searches;
  for (Mapped& mapped : mapped_) {
    if ((mapped.*search).directory == nullptr || Recall(mapped.*search)) continue;
    searches.push_back({mapped.member->table.get(), &(mapped.*search)});
  }
  return searches;
}

absl::Status Slots::Lend(Search Mapped::* search, bool urgent) {
  const std::vector<TableSearch> searches = Unanswered(search);
  return searches.empty() ? absl::OkStatus() : FindAndLend(searches, NewGrowth(urgent), work_);
}

absl::Status Slots::LendKeys(bool urgent) {
  const auto prepare = [&] {
    for (Mapped& mapped : mapped_) {
      const Batch::Member& member = *mapped.member;
      TablePartition& table = *member.table;
      if (!table.keyed()) continue;
      mapped.keys = {&*table.storage().keys, member.distinct, member.distinct_count, &member.found};
      if (purpose_ == Purpose::kWrite) mapped.keys.kept_free = table.counters().promised_keys;
    }
  };
  // New ids are searched for as soon as the device has numbered them, which saves a wait.
  std::vector<TableSearch> searches;
  std::span<const int32_t> missed;
  ES_RETURN_IF_ERROR(batch_.Number(/*all=*/false, work_, [&]() -> absl::Status {
    prepare();
    searches = Unanswered(&Mapped::keys);
    ES_ASSIGN_OR_RETURN(missed, Find(searches, work_));
    return absl::OkStatus();
  }));
  if (searches.empty()) {
    prepare();
    return Lend(&Mapped::keys, urgent);
  }
  for (Mapped& mapped : mapped_) {
    if (mapped.keys.directory == nullptr) continue;
    mapped.keys.ids = mapped.member->distinct;
    mapped.keys.id_count = nullptr;
  }
  return LendToMissing(searches, missed, NewGrowth(urgent), work_);
}

absl::Status Slots::FindRows() {
  if (mapped_.empty()) return absl::OkStatus();
  const bool urgent = purpose_ == Purpose::kUpdate;
  ES_RETURN_IF_ERROR(LendKeys(urgent));
  for (Mapped& mapped : mapped_) {
    TablePartition& table = *mapped.member->table;
    const Search& keys = mapped.keys;
    if (std::atomic<int64_t>& most = table.counters().most_distinct_ids;
        purpose_ == Purpose::kLookup || of_update()) {
      most = std::max<int64_t>(most, keys.ids.size());
    }
    if (purpose_ == Purpose::kLookup) {
      table.counters().key_hits += keys.ids.size() - keys.missing_count;
      table.counters().key_misses += keys.missing_count;
    } else if (of_update() && table.storage().candidates && keys.missing_count > 0) {
      mapped.candidates = {&*table.storage().candidates, {keys.missing.ids, keys.missing_count}};
    }
  }
  return Lend(&Mapped::candidates, urgent);
}

absl::Status Slots::FillCaches() {
  std::vector<std::shared_ptr<TablePartition>> cached;
  for (Mapped& mapped : mapped_) {
    const std::shared_ptr<TablePartition>& table = mapped.member->table;
    if (!table->cached()) continue;
    cached.push_back(table);
    mapped.cache = {&table->storage().cache->directory, mapped.rows()};
  }
  if (cached.empty()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(TrimCaches(cached, work_));  // If nothing has since their last use.
  absl::Status lent = Lend(&Mapped::cache, /*urgent=*/false);
  if (absl::IsResourceExhausted(lent)) {
    for (const Mapped& mapped : mapped_) {
      if (mapped.cache.directory == nullptr) continue;
      ES_RETURN_IF_ERROR(VacateCache(*mapped.member->table, mapped.cache.ids.size(), work_));
    }
    lent = Lend(&Mapped::cache, /*urgent=*/purpose_ == Purpose::kUpdate);
  }
  ES_RETURN_IF_ERROR(lent);

  std::vector<CachedRows> lacking;
  for (const Mapped& mapped : mapped_) {
    if (mapped.cache.directory == nullptr) continue;
    const Search& cache = mapped.cache;
    TablePartition& table = *mapped.member->table;
    lacking.push_back({&table, cache.missing.ids, cache.missing.slots, cache.missing_count});
    if (purpose_ != Purpose::kLookup) continue;
    table.counters().cache_hits += cache.ids.size() - cache.missing_count;
    table.counters().cache_misses += cache.missing_count;
  }
  ES_RETURN_IF_ERROR(MoveRows(lacking, Toward::kCache, work_));

  Operations inserts;
  Operations touches;
  for (const Mapped& mapped : mapped_) {
    if (mapped.cache.directory == nullptr) continue;
    Cache& cache = *mapped.member->table->storage().cache;
    cache.in_use = mapped.cache.ids.size();
    inserts.emplace_back(InsertAll(mapped.cache));
    touches.emplace_back(Touch(mapped.cache, ++cache.clock, changes()));
  }
  ES_RETURN_IF_ERROR(Fatal(work_.backend().Run(inserts)));
  return Fatal(work_.backend().Run(touches));
}

std::vector<RowLists> Slots::ChangedRows(
    absl::FunctionRef<bool(const TablePartition&)> wanted) const {
  std::vector<RowLists> tables;
  auto mapped = mapped_.begin();
  for (const Batch::Member& member : batch_.members()) {
    const Mapped* const own = member.mapped() ? &*mapped++ : nullptr;
    if (!wanted(*member.table)) continue;
    RowLists rows{member.table.get()};
    if (changes() && own != nullptr) {
      rows.lists = {own->rows()};
    } else if (changes()) {
      for (const int32_t f : member.features) rows.lists.push_back(batch_.features()[f].ids);
    } else if (own != nullptr && own->keys.missing_count > 0) {
      // A slot that is lent may be that of a row which has been evicted since a cut.
      rows.lists = {IndexView(own->keys.missing.slots, own->keys.missing_count)};
    }
    if (!rows.lists.empty()) tables.push_back(std::move(rows));
  }
  return tables;
}

absl::Status Slots::FillSlots() {
  if (changes() || !mapped_.empty()) {
    ES_RETURN_IF_ERROR(
        SetAside(ChangedRows([](const auto& table) { return table.cut() != nullptr; }), work_));
  }
  if (mapped_.empty()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(FillCaches());
  ES_RETURN_IF_ERROR(InitializeFresh());
  // Admission touches no row, and so can overlap what the caller does to them.
  return changes() ? work_.backend().Fork() : absl::OkStatus();
}

absl::Status Slots::InitializeFresh() {
  kernels::Carving carving;
  for (Mapped& mapped : mapped_) {
    mapped.fresh_slots = mapped.keys.missing.slots;
    if (mapped.cache.directory != nullptr)
      carving.Add(mapped.fresh_slots, mapped.keys.missing_count);
  }
  ES_RETURN_IF_ERROR(work_.Borrow(carving));
  const auto lacks_ids = [](const Mapped& mapped) { return mapped.keys.missing_count > 0; };
  if (std::ranges::none_of(mapped_, lacks_ids)) return absl::OkStatus();
  if (changes()) {
    ES_ASSIGN_OR_RETURN(admissions_, work_.NewCounters(2 * mapped_.size()));
  }

  Operations maps;
  std::vector<kernels::Initialization> fresh;
  for (const Mapped& mapped : mapped_) {
    const int64_t count = mapped.keys.missing_count;
    if (count == 0) continue;
    if (mapped.cache.directory != nullptr) {
      maps.emplace_back(kernels::MapIds{
          {mapped.keys.missing.places, count}, mapped.fresh_slots, mapped.cache.slots});
    }
    const TablePartition& table = *mapped.member->table;
    const TableDefinition& definition = table.definition();
    const bool zeros = !changes() && definition.keys->unknown_as_zeros;
    fresh.push_back({table.View(),
                     zeros ? Initializer::Constant(0) : definition.init,
                     {mapped.fresh_slots, count}});
  }
  ES_RETURN_IF_ERROR(work_.backend().Run(maps));
  return work_.backend().InitializeSlots(fresh);
}

absl::StatusOr<Batch::Views> Slots::ForLookup() {
  Batch::Views batch(batch_);
  if (mapped_.empty()) return batch;

  std::vector<int32_t*> slots(mapped_.size());
  kernels::Carving carving;
  for (size_t i = 0; i < mapped_.size(); ++i) carving.Add(slots[i], mapped_[i].member->id_count);
  ES_RETURN_IF_ERROR(work_.Borrow(carving));
  Operations maps;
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

Batch::Views Slots::ForApply() const {
  Batch::Views batch = batch_.ForApply();
  for (const Mapped& mapped : mapped_) {
    kernels::RowMap& map = batch.tables()[mapped.member - batch_.members().data()].map;
    if (mapped.keys.directory != nullptr) {
      map.slots = mapped.slots();
    } else {
      map.index = mapped.cache.directory->view().index;
    }
  }
  return batch;
}

absl::Status Slots::Admit() {
  // Admission reads the candidates as they were, and a touch finds its slot inserted.
  const bool update = of_update();
  Operations inserts;
  Operations second;
  Operations third;
  Operations fourth;
  std::vector<Touched> touched;
  for (size_t i = 0; i < mapped_.size(); ++i) {
    const auto& [member, keys, candidates, cache, fresh_slots] = mapped_[i];
    if (keys.directory == nullptr) continue;
    const int64_t now = member->table->counters().step + (update ? 1 : 0);
    second.emplace_back(Touch(keys, now, update));
    touched.push_back({keys.directory, {keys.slots, keys.ids.size()}, now});
    if (keys.missing_count == 0) continue;
    const kernels::Admission admission = mapped_[i].admission(update);
    inserts.emplace_back(kernels::InsertIds{keys.directory->view(), keys.missing,
                                            keys.missing_count, admission,
                                            admissions_.on_device + 2 * i});
    if (candidates.directory == nullptr) continue;
    second.emplace_back(InsertAll(candidates));
    third.emplace_back(Touch(candidates, now, true));
    touched.push_back({candidates.directory, {candidates.slots, candidates.ids.size()}, now});
    fourth.emplace_back(kernels::ReleaseSlots{.directory = candidates.directory->view(),
                                              .among = touched.back().slots,
                                              .uses = admission.after,
                                              .released = admissions_.on_device + 2 * i + 1});
  }
  for (const Operations* operations : {&inserts, &second, &third, &fourth}) {
    if (!operations->empty()) ES_RETURN_IF_ERROR(work_.backend().RunBeside(*operations));
  }
  if (!inserts.empty()) ES_RETURN_IF_ERROR(work_.Read(admissions_));
  for (size_t i = 0; i < mapped_.size(); ++i) {
    const auto& [member, keys, candidates, cache, fresh_slots] = mapped_[i];
    if (keys.missing_count == 0) continue;
    const int64_t admitted = keys.missing_count - admissions_.values[2 * i];
    keys.directory->Inserted(admitted);
    member->table->counters().admitted += admitted;
    if (candidates.directory != nullptr)
      candidates.directory->Released(admissions_.values[2 * i + 1]);
  }
  return NoteTouched(touched, work_);
}

absl::Status Slots::Settle(bool admit) {
  const std::vector<RowLists> followed = ChangedRows(
      [](const auto& table) { return table.changes() != nullptr || table.outflow() != nullptr; });
  Operations marks;
  std::vector<RowLists> moving;
  for (const RowLists& rows : followed) {
    if (rows.table->outflow() != nullptr) moving.push_back(rows);
    if (rows.table->changes() == nullptr) continue;
    for (const IndexView& list : rows.lists) {
      marks.emplace_back(kernels::MarkRows{list, rows.table->changes()->data<uint32_t>()});
    }
  }
  ES_RETURN_IF_ERROR(Fatal(work_.backend().Run(marks)));
  if (admit) ES_RETURN_IF_ERROR(Fatal(Admit()));
  return Outflow::NoteChanged(moving, work_);
}

absl::Status Slots::Forget(TablePartition& table, bool candidates, IndexView ids,
                           wire::Work& work) {
  Directory& directory = candidates ? *table.storage().candidates : *table.storage().keys;
  kernels::FindPresent find{directory.view().index, ids};
  kernels::Carving carving;
  carving.Add(find.slots, ids.size());
  carving.Add(find.places, ids.size());
  ES_RETURN_IF_ERROR(work.Borrow(carving));
  ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(1));
  find.found = counters.on_device;
  ES_RETURN_IF_ERROR(work.backend().Run({{find}}));
  ES_RETURN_IF_ERROR(work.Read(counters));
  const kernels::FreeSlots release{directory.view(), find.slots, counters.values[0]};
  directory.Released(release.slot_count);
  return Fatal(work.backend().Run({{release}}));
}

absl::Status Slots::Restore(TablePartition& table, bool candidates, IndexView ids,
                            const uint32_t* stamps, const uint32_t* uses, wire::Work& work) {
  Storage& storage = table.storage();
  Search search{candidates ? &*storage.candidates : &*storage.keys, ids};
  for (const bool by_frequency : {false, true}) search.directory->shortlist(by_frequency).Clear();
  ES_RETURN_IF_ERROR(
      FindAndLend({{{&table, &search}}}, Growth(work.backend(), 0, /*urgent=*/true), work));
  ES_RETURN_IF_ERROR(Fatal(work.backend().Run({{InsertAll(search)}})));
  kernels::TouchSlots touch = Touch(search, 0, false);
  touch.own_stamps = stamps;
  touch.own_uses = uses;
  return Fatal(work.backend().Run({{touch}}));
}

}  // namespace embedshard::server
