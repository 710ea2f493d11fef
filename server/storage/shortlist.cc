#include "server/storage/shortlist.h"

#include <algorithm>
#include <tuple>

#include "kernels/rules/random.h"
#include "server/storage/selection.h"

namespace embedshard::server {
namespace {

// Where lists do not last, filling them adds about this fraction to the cost of searching.
constexpr int64_t kRestPerWorthwhileSearch = 8;

Shortlist::Entry EntryOf(const kernels::SlotRecord& record, int64_t now) {
  const uint32_t age = static_cast<uint32_t>(now) - record.usage.stamp;
  return {record.id, now - age, record.usage.uses, record.slot};
}

}  // namespace

// Entries of one rank are ordered too, so that copies come together.
bool Shortlist::Later::operator()(const Entry& a, const Entry& b) const {
  if (by_frequency && a.uses != b.uses) return a.uses > b.uses;
  if (a.step != b.step) return a.step > b.step;
  if (a.id != b.id) return kernels::Mix(a.id) > kernels::Mix(b.id);
  return std::tie(a.uses, a.slot) > std::tie(b.uses, b.slot);
}

kernels::Ranking::Rank Shortlist::Bound(int64_t now) const {
  int64_t id = last_.id;
  kernels::SlotUsage usage = last_.record().usage;
  const kernels::DirectoryView one{.index = {.ids = &id}, .usage = &usage};
  const kernels::Ranking ranking = RankingAt(now + 1, by_frequency());
  return {{ranking.Word(one, 0, 0), ranking.Word(one, 0, 1), ranking.Word(one, 0, 2)}};
}

Shortlist::Entry Shortlist::Pop() {
  const Entry entry = first();
  while (!empty() && first() == entry) {
    std::ranges::pop_heap(heap_, later_);
    heap_.pop_back();
  }
  return entry;
}

void Shortlist::PutBack(const Entry& entry) {
  heap_.push_back(entry);
  std::ranges::push_heap(heap_, later_);
}

void Shortlist::Add(std::span<const kernels::SlotRecord> records, int64_t now) {
  for (const kernels::SlotRecord& record : records) PutBack(EntryOf(record, now));
  if (heap_.size() <= 2 * usual_size_) return;
  const auto kept = heap_.end() - static_cast<int64_t>(usual_size_);
  std::ranges::nth_element(heap_, kept, later_);
  heap_.erase(heap_.begin(), kept);
  Arrange();
}

void Shortlist::Retire(int64_t worthwhile) {
  if (served_ < worthwhile) resting_ = kRestPerWorthwhileSearch * worthwhile;
  Clear();
}

bool Shortlist::WorthFilling() {
  if (resting_ == 0) return !ready_;
  --resting_;
  return false;
}

void Shortlist::Fill(std::span<const kernels::SlotRecord> records, int64_t now) {
  heap_.clear();
  heap_.reserve(records.size());
  for (const kernels::SlotRecord& record : records) heap_.push_back(EntryOf(record, now));
  usual_size_ = heap_.size();
  served_ = 0;
  ready_ = true;
  Arrange();
}

void Shortlist::Clear() {
  ready_ = false;
  heap_ = std::vector<Entry>();
}

void Shortlist::Arrange() {
  last_ = *std::ranges::min_element(heap_, later_);
  std::ranges::make_heap(heap_, later_);
}

}  // namespace embedshard::server
