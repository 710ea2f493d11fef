#include "server/storage/shortlisting.h"

#include <algorithm>
#include <new>
#include <vector>

#include "base/status_macros.h"
#include "server/storage/selection.h"

namespace embedshard::server {
namespace {

using kernels::RecordSlots;
using kernels::SlotRecord;

// A list is this many times shorter than its directory. That makes an entry's share of the search
// cost about as much as the host spends on the entry.
constexpr int64_t kSlotsPerEntryOnCpu = 32;
constexpr int64_t kSlotsPerEntryOnGpu = 1024;
constexpr int64_t kShortestList = 256;

// Runs `keep`, and clears the lists if that fails.
template <typename Keep>
absl::Status OrClear(std::span<const ListAt> lists, Keep keep) {
  if (lists.empty()) return absl::OkStatus();
  absl::Status status;
  try {
    status = keep();
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("out of host memory");
  }
  if (status.ok()) return status;
  for (const ListAt& at : lists) at.list->Clear();
  return absl::IsResourceExhausted(status) ? absl::OkStatus() : status;
}

// Runs the operations, and calls take(i, records) with what each has found.
template <typename Take>
absl::Status Record(std::span<RecordSlots> recordings, wire::Work& work, Take take) {
  kernels::Carving carving;
  for (RecordSlots& recording : recordings) carving.Add(recording.records, recording.room);
  ES_ASSIGN_OR_RETURN(kernels::Loan records, carving.Borrow(work.pools().pinned()));
  work.Hold(std::move(records));
  ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(recordings.size()));
  std::vector<kernels::Operation> operations;
  for (RecordSlots& recording : recordings) {
    recording.found = counters.on_device + operations.size();
    operations.emplace_back(recording);
  }
  ES_RETURN_IF_ERROR(work.backend().Run(operations));
  ES_RETURN_IF_ERROR(work.Read(counters));
  for (size_t i = 0; i < recordings.size(); ++i) {
    take(i, std::span<const SlotRecord>(recordings[i].records, counters.values[i]));
  }
  return absl::OkStatus();
}

// A Taking under way. It confirms more entries than it wants, as some are stale.
class Taker {
 public:
  explicit Taker(const Taking& taking) : taking_(taking) {}

  // Takes the next entries off the list. False if there is no more to do.
  bool Draw() {
    Shortlist& list = *taking_.from.list;
    const int64_t size =
        2 * std::min<int64_t>(std::max(taking_.wanted, std::ssize(drawn_)), INT32_MAX);
    drawn_.clear();
    while (taking_.wanted > 0 && std::ssize(drawn_) < size && !list.empty() &&
           list.first().step <= taking_.latest) {
      const Shortlist::Entry entry = list.Pop();
      (list.by_frequency() && entry.step == taking_.from.now ? spared_ : drawn_).push_back(entry);
    }
    if (!drawn_.empty()) return true;
    for (const Shortlist::Entry& entry : spared_) list.PutBack(entry);
    return false;
  }

  void AddArrays(kernels::Carving& carving) {
    carving.Add(records_, std::ssize(drawn_));
    carving.Add(slots_, std::ssize(drawn_));
  }

  kernels::ConfirmRecords Confirm() const {
    std::ranges::transform(drawn_, records_, &Shortlist::Entry::record);
    return {taking_.from.directory->view(), records_, std::ssize(drawn_), slots_};
  }

  kernels::FreeSlots Choose() {
    chosen_ = 0;
    for (size_t i = 0; i < drawn_.size(); ++i) {
      if (slots_[i] == kernels::IdIndex::kMissing) continue;
      if (chosen_ < taking_.wanted) {
        slots_[chosen_++] = slots_[i];
      } else {
        spared_.push_back(drawn_[i]);
      }
    }
    return {taking_.from.directory->view(), slots_, chosen_};
  }

  void NoteFreed() {
    taking_.from.directory->Released(chosen_);
    taking_.wanted -= chosen_;
  }

 private:
  Taking taking_;
  std::vector<Shortlist::Entry> drawn_;
  std::vector<Shortlist::Entry> spared_;
  SlotRecord* records_ = nullptr;  // This and the next are in pinned memory.
  int32_t* slots_ = nullptr;
  int64_t chosen_ = 0;
};

absl::Status TakeOnce(std::span<Taker> takers, wire::Work& work) {
  kernels::Carving carving;
  for (Taker& taker : takers) taker.AddArrays(carving);
  ES_ASSIGN_OR_RETURN(kernels::Loan arrays, carving.Borrow(work.pools().pinned()));
  work.Hold(std::move(arrays));
  std::vector<kernels::Operation> operations;
  for (const Taker& taker : takers) operations.emplace_back(taker.Confirm());
  ES_RETURN_IF_ERROR(work.backend().Run(operations));
  ES_RETURN_IF_ERROR(work.backend().Wait());
  operations.clear();
  for (Taker& taker : takers) operations.emplace_back(taker.Choose());
  ES_RETURN_IF_ERROR(work.backend().Run(operations));
  for (Taker& taker : takers) taker.NoteFreed();
  return absl::OkStatus();
}

}  // namespace

int64_t ShortlistLength(const Directory& directory, const kernels::Backend& backend) {
  const int64_t ratio = backend.is_host() ? kSlotsPerEntryOnCpu : kSlotsPerEntryOnGpu;
  return std::max(directory.slots() / ratio, kShortestList);
}

absl::Status FillShortlists(std::span<const ListAt> lists, wire::Work& work) {
  return OrClear(lists, [&]() -> absl::Status {
    std::vector<RecordSlots> recordings(lists.size());
    std::vector<Selection> selections;
    for (const auto& [directory, list, now] : lists) {
      RecordSlots& recording = recordings[selections.size()] = {
          .directory = directory->view(),
          .ranking = RankingAt(now + 1, list->by_frequency()),
          .room = std::min(ShortlistLength(*directory, work.backend()), directory->live())};
      selections.push_back({recording.directory, recording.ranking, recording.room,
                            recording.room / 2, &recording.last});
    }
    ES_RETURN_IF_ERROR(Select(selections, work));
    return Record(recordings, work,
                  [&](size_t i, auto records) { lists[i].list->Fill(records, lists[i].now); });
  });
}

absl::Status NoteTouched(std::span<const Touched> touched, wire::Work& work) {
  std::vector<ListAt> lists;
  std::vector<RecordSlots> recordings;
  for (const auto& [directory, slots, now] : touched) {
    for (const bool by_frequency : {false, true}) {
      Shortlist& list = directory->shortlist(by_frequency);
      if (slots.count == 0 || !list.ready() || !list.MayTake(now)) continue;
      lists.push_back({directory, &list, now});
      recordings.push_back({.directory = directory->view(),
                            .among = slots,
                            .ranking = RankingAt(now + 1, by_frequency),
                            .last = list.Bound(now),
                            .room = slots.count});
    }
  }
  return OrClear(lists, [&] {
    return Record(recordings, work, [&](size_t i, auto records) {
      // A search is quicker than taking so many into the list.
      if (std::ssize(records) > ShortlistLength(*lists[i].directory, work.backend())) {
        lists[i].list->Retire(/*worthwhile=*/2);
      } else {
        lists[i].list->Add(records, lists[i].now);
      }
    });
  });
}

absl::Status TakeFromShortlists(std::span<const Taking> takings, wire::Work& work) {
  std::vector<ListAt> lists;
  for (const Taking& taking : takings) lists.push_back(taking.from);
  return OrClear(lists, [&]() -> absl::Status {
    std::vector<Taker> open(takings.begin(), takings.end());
    while (true) {
      std::vector<Taker> drawing;
      for (Taker& taker : open) {
        if (taker.Draw()) drawing.push_back(std::move(taker));
      }
      if (drawing.empty()) return absl::OkStatus();
      open = std::move(drawing);
      ES_RETURN_IF_ERROR(TakeOnce(open, work));
    }
  });
}

}  // namespace embedshard::server
