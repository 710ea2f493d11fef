#include "server/storage/selection.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "base/status_macros.h"

namespace embedshard::server {
namespace {

using kernels::CountRanks;

// Fixes one digit of the last rank in each pass, from the highest.
class RadixSelection {
 public:
  explicit RadixSelection(const Selection& selection)
      : selection_(&selection),
        wanted_(selection.wanted),
        pass_{.directory = selection.directory, .ranking = selection.ranking} {
    StartWord(pass_.ranking.by_frequency ? 0 : 1);
  }

  bool done() const { return done_; }
  CountRanks Pass(int32_t* buckets) {
    pass_.buckets = buckets;
    return pass_;
  }

  void Narrow(std::span<const int32_t> buckets) {
    uint64_t digit = 0;
    while (buckets[digit] < wanted_) wanted_ -= buckets[digit++];
    done_ = buckets[digit] == wanted_;  // As it must be at the last digit: ranks are distinct.
    if (!done_ && digit > 0 && wanted_ <= selection_->slack) {
      --digit;
      done_ = true;
    }
    pass_.prefix.words[pass_.word] |= digit << pass_.shift;
    if (done_) {
      kernels::Ranking::Rank& last = *selection_->last = pass_.prefix;
      last.words[pass_.word] |= (uint64_t{1} << pass_.shift) - 1;
      std::fill(last.words + pass_.word + 1, std::end(last.words), ~uint64_t{0});
    } else if (pass_.shift == 0) {
      StartWord(pass_.word + 1);
    } else {
      pass_.shift -= CountRanks::kDigitBits;
    }
  }

 private:
  void StartWord(int word) {
    const int bits = word == 2 ? 64 : std::bit_width(pass_.ranking.ceiling);
    pass_.word = word;
    pass_.shift = (bits - 1) / CountRanks::kDigitBits * CountRanks::kDigitBits;
  }

  const Selection* selection_;
  int64_t wanted_;
  CountRanks pass_;
  bool done_ = false;
};

}  // namespace

kernels::Ranking RankingAt(int64_t now, bool by_frequency) {
  // An alter may set the step back, so it bounds neither ages nor uses.
  return {.now = static_cast<uint32_t>(now), .ceiling = UINT32_MAX, .by_frequency = by_frequency};
}

absl::Status Select(std::span<const Selection> selections, wire::Work& work) {
  std::vector<RadixSelection> open(selections.begin(), selections.end());
  while (!open.empty()) {
    ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(open.size() * CountRanks::kBuckets));
    std::vector<kernels::Operation> passes;
    for (size_t i = 0; i < open.size(); ++i) {
      passes.emplace_back(open[i].Pass(counters.on_device + i * CountRanks::kBuckets));
    }
    ES_RETURN_IF_ERROR(work.backend().Run(passes));
    ES_RETURN_IF_ERROR(work.Read(counters));
    for (size_t i = 0; i < open.size(); ++i) {
      open[i].Narrow(counters.values.subspan(i * CountRanks::kBuckets, CountRanks::kBuckets));
    }
    std::erase_if(open, [](const RadixSelection& selection) { return selection.done(); });
  }
  return absl::OkStatus();
}

}  // namespace embedshard::server
