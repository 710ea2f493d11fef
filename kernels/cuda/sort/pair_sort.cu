#include <algorithm>
#include <bit>
#include <vector>

#include "kernels/cuda/sort/digit_pass.cuh"
#include "kernels/cuda/sort/pair_sort.h"
#include "kernels/cuda/sort/short_lists.cuh"

namespace embedshard::kernels::cuda {
namespace {

constexpr const char* kDoing = "sorting ids";

// One of the two sizes of MovePairsKernel.
struct Mover {
  template <int kThreads>
  static Mover Of() {
    using Ranker = TileRanker<kThreads, kMoveItems>;
    return {MovePairsKernel<kThreads>, kThreads, Ranker::SharedBytes(Ranker::kCapacity, kMostBins)};
  }

  void (*kernel)(SegmentList<PassSegment>);
  unsigned threads;
  size_t shared_bytes;
};

int64_t RoundToGrain(int64_t pairs) { return DivideUp(pairs, kTileGrain) * kTileGrain; }

// The passes of a sort. A list takes part in as many of the first ones as its keys need.
class Schedule {
 public:
  Schedule(std::span<const SortList> lists, const Queue& queue) : lists_(lists) {
    int64_t pairs = 0;
    for (const SortList& list : lists) pairs += list.count;
    // Large tiles write more pairs of a bin together, and small ones spread a small sort wider.
    constexpr int64_t kManyPairs = 4096;  // For each multiprocessor.
    const Mover large = Mover::Of<512>();
    const bool room = large.shared_bytes <= queue.most_shared_bytes();
    const bool many = pairs >= kManyPairs * queue.multiprocessors();
    mover_ = room && many ? large : Mover::Of<256>();

    size_t spare_pairs = 0;
    for (size_t l = 0; l < lists.size(); ++l) {
      const auto key_bits = static_cast<uint32_t>(std::bit_width((lists[l].keys - 1) | 1));
      Digit digit = Digit::First(key_bits, kMostDigitBits - (many ? 1 : 0));
      const auto passes = static_cast<size_t>(DivideUp(key_bits, digit.bits));
      if (passes_.size() < passes) passes_.resize(passes);
      for (size_t p = 0; p < passes; ++p, digit = digit.Next()) {
        passes_[p].push_back({.segment = {.digit = digit, .count = lists[l].count},
                              .list = l,
                              .first_spare = spare_pairs,
                              .to_spare = (passes - p) % 2 == 0});
      }
      if (passes > 1) spare_pairs += lists[l].count;
    }
    size_t counts = 0;
    for (std::vector<Step>& pass : passes_) {
      counts = std::max(counts, CutIntoChunks(pass, queue.multiprocessors()));
    }
    spare_ = layout_.Add<uint2>(spare_pairs);
    counts_ = layout_.Add<uint32_t>(counts);
  }

  size_t scratch_bytes() const { return layout_.bytes(); }

  absl::Status Enqueue(std::byte* scratch, Queue& queue) const {
    std::vector<std::pair<SegmentList<PassSegment>, SegmentList<PassSegment>>> launches;
    std::vector<PassSegment> segments;
    for (const std::vector<Step>& pass : passes_) {
      segments.clear();
      for (const Step& step : pass) segments.push_back(Place(step, scratch));
      ES_ASSIGN_OR_RETURN(const auto by_chunk, UploadSegments(segments, queue));
      const auto scan_blocks = [](const PassSegment& each) {
        return each.digit.bins() / kScanBins;
      };
      ES_ASSIGN_OR_RETURN(const auto by_bin,
                          UploadBlocks(segments, by_chunk.segments, scan_blocks, queue));
      launches.emplace_back(by_chunk, by_bin);
    }
    ES_RETURN_IF_ERROR(queue.Send());
    for (const auto& [by_chunk, by_bin] : launches) {
      ES_RETURN_IF_ERROR(LaunchEarly(CountDigitsKernel, {by_chunk.blocks, kCountThreads}, kDoing,
                                     queue, by_chunk));
      ES_RETURN_IF_ERROR(
          LaunchEarly(ScanChunksKernel, {by_bin.blocks, kBlockThreads}, kDoing, queue, by_bin));
      ES_RETURN_IF_ERROR(LaunchEarly(mover_.kernel,
                                     {by_chunk.blocks, mover_.threads, mover_.shared_bytes}, kDoing,
                                     queue, by_chunk));
    }
    return absl::OkStatus();
  }

 private:
  // One list in one pass. Its pairs go back and forth between its result and spare room.
  struct Step {
    PassSegment segment;
    size_t list;
    size_t first_spare;
    size_t first_count;
    bool to_spare;
  };

  // Every chunk costs a count for each bin, so there are no more than can run at once. Returns the
  // number of counts.
  size_t CutIntoChunks(std::vector<Step>& pass, int multiprocessors) const {
    constexpr int64_t kSmallestChunk = 2048;
    constexpr int64_t kResidentThreads = 1024;
    const int64_t at_once = multiprocessors * kResidentThreads / mover_.threads;
    const auto chunks_of = [&](int64_t size) {
      int64_t chunks = 0;
      for (const Step& step : pass) chunks += DivideUp(step.segment.count, size);
      return chunks;
    };
    int64_t size = std::max(kSmallestChunk, DivideUp(chunks_of(1), at_once));
    while (2 * std::ssize(pass) <= at_once && chunks_of(size) > at_once) size += size / 32;

    size_t counts = 0;
    for (Step& step : pass) {
      PassSegment& segment = step.segment;
      const int64_t chunk = RoundToGrain(DivideUp(segment.count, DivideUp(segment.count, size)));
      const int64_t tiles = DivideUp(chunk, mover_.threads * kMoveItems);
      segment.chunks = static_cast<uint32_t>(DivideUp(segment.count, chunk));
      segment.chunk_size = static_cast<uint32_t>(chunk);
      segment.tile_size = static_cast<uint32_t>(RoundToGrain(DivideUp(chunk, tiles)));
      step.first_count = counts;
      counts += size_t{segment.chunks + 1} * segment.digit.bins();
    }
    return counts;
  }

  PassSegment Place(const Step& step, std::byte* scratch) const {
    const SortList& list = lists_[step.list];
    uint2* const spare = spare_.In(scratch) + step.first_spare;
    PassSegment segment = step.segment;
    segment.from =
        segment.digit.shift == 0 ? list.from : PairSource::Stored(step.to_spare ? list.to : spare);
    segment.to = step.to_spare ? spare : list.to;
    segment.counts = counts_.In(scratch) + step.first_count;
    return segment;
  }

  std::span<const SortList> lists_;
  Mover mover_;
  std::vector<std::vector<Step>> passes_;
  Layout layout_;
  Layout::Array<uint2> spare_;
  Layout::Array<uint32_t> counts_;
};

}  // namespace

size_t SortPairsScratchBytes(std::span<const SortList> lists, const Queue& queue) {
  return AreShort(lists, queue) ? 0 : Schedule(lists, queue).scratch_bytes();
}

absl::Status SortPairs(std::span<const SortList> lists, std::byte* scratch, Queue& queue) {
  if (lists.empty()) return absl::OkStatus();
  if (AreShort(lists, queue)) return SortShortLists(lists, queue);
  return Schedule(lists, queue).Enqueue(scratch, queue);
}

}  // namespace embedshard::kernels::cuda
