#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/rules/directory.h"

namespace embedshard::server {

// The slots of a directory that are next to go, in order, in host memory. It spares eviction a
// search of the directory, and changes no result: it may be cleared at any time.
//
// While it is ready, it has an entry for every slot whose rank is at most its bound. A slot that
// is used or freed leaves a stale entry behind, so each must be confirmed. Whoever uses slots adds
// those that are then within the bound. Ranks here do not put the latest step's slots last.
class Shortlist {
 public:
  struct Entry {
    bool operator==(const Entry&) const = default;
    kernels::SlotRecord record() const { return {id, {static_cast<uint32_t>(step), uses}, slot}; }

    int64_t id;
    int64_t step;  // Its stamp, on a clock that does not wrap.
    uint32_t uses;
    int32_t slot;
  };

  explicit Shortlist(bool by_frequency) : later_{by_frequency} {}

  bool by_frequency() const { return later_.by_frequency; }
  bool ready() const { return ready_; }
  // The rest need it to be ready, apart from the last three.

  // True if a slot that is used in step `now` could be within the bound.
  bool MayTake(int64_t now) const { return by_frequency() || last_.step >= now; }
  // In the order of age: true if it has all the slots that were last used by this step.
  bool Covers(int64_t step) const { return step < last_.step; }
  // The bound, as RankingAt(now + 1) gives it.
  kernels::Ranking::Rank Bound(int64_t now) const;

  bool empty() const { return heap_.empty(); }
  const Entry& first() const { return heap_.front(); }
  Entry Pop();  // And its copies.
  void PutBack(const Entry& entry);
  // Lowers the bound if the list has grown long.
  void Add(std::span<const kernels::SlotRecord> records, int64_t now);

  // Counts a search that it has spared.
  void NoteServed() { ++served_; }
  // Clears a list that has run out. Unless that spared `worthwhile` searches, it rests for some.
  void Retire(int64_t worthwhile);

  // Ask once for each search.
  bool WorthFilling();
  // `records` are all the slots up to some rank: at least one.
  void Fill(std::span<const kernels::SlotRecord> records, int64_t now);
  void Clear();

 private:
  struct Later {
    bool operator()(const Entry& a, const Entry& b) const;
    bool by_frequency;
  };

  // Makes a heap of the entries, and their last rank the bound.
  void Arrange();

  Later later_;
  bool ready_ = false;
  std::vector<Entry> heap_;
  Entry last_{};
  size_t usual_size_ = 0;
  int64_t served_ = 0;
  int64_t resting_ = 0;
};

}  // namespace embedshard::server
