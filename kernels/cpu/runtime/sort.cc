#include "kernels/cpu/runtime/sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace embedshard::kernels::cpu {
namespace {

// Wider digits need fewer passes, but write to more places at once than the caches hold.
constexpr int kWidestDigit = 11;
constexpr int64_t kBuckets = int64_t{1} << kWidestDigit;
// Up to here, clearing and scanning histograms costs more than comparing.
constexpr int64_t kLongestInsertionSort = 32;
// Fewer pairs are not worth waking a thread for.
constexpr int64_t kPairsPerThread = 1 << 13;

void InsertionSort(Pair* pairs, int64_t size) {
  for (int64_t i = 1; i < size; ++i) {
    const Pair pair = pairs[i];
    int64_t at = i;
    for (; at > 0 && pairs[at - 1].key > pair.key; --at) pairs[at] = pairs[at - 1];
    pairs[at] = pair;
  }
}

// Sorts from the lowest digit up. In each pass a task counts the digits of one chunk, and then
// moves that chunk. `counts` has kBuckets values for each chunk.
void RadixSort(const SortList& list, int64_t chunks, uint32_t* counts, ThreadPool& pool) {
  const int bits = static_cast<int>(std::bit_width(list.largest_key));
  if (bits == 0) return;
  const int size_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(list.size)));
  const int widest = std::clamp(size_bits, 6, kWidestDigit);
  const int passes = (bits + widest - 1) / widest;
  const int width = (bits + passes - 1) / passes;
  const uint32_t mask = (1U << width) - 1;
  const auto chunk_of = [&](const Pair* pairs, int64_t chunk) {
    return std::span(pairs + list.size * chunk / chunks, pairs + list.size * (chunk + 1) / chunks);
  };

  Pair* from = list.pairs;
  Pair* to = list.spare;
  for (int shift = 0; shift < bits; shift += width) {
    pool.Run(chunks, [=](int64_t chunk) {
      uint32_t* const count = counts + chunk * kBuckets;
      const auto digit = [shift, mask](Pair pair) { return (pair.key >> shift) & mask; };
      std::fill_n(count, mask + 1, 0);
      for (const Pair pair : chunk_of(from, chunk)) ++count[digit(pair)];
    });
    uint32_t start = 0;
    for (uint32_t digit = 0; digit <= mask; ++digit) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        start += std::exchange(counts[chunk * kBuckets + digit], start);
      }
    }
    pool.Run(chunks, [=](int64_t chunk) {
      uint32_t* const next = counts + chunk * kBuckets;
      const auto digit = [shift, mask](Pair pair) { return (pair.key >> shift) & mask; };
      for (const Pair pair : chunk_of(from, chunk)) to[next[digit(pair)]++] = pair;
    });
    std::swap(from, to);
  }
  if (from == list.pairs) return;
  pool.Run(chunks, [&](int64_t chunk) {
    const std::span<const Pair> sorted = chunk_of(from, chunk);
    std::ranges::copy(sorted, list.pairs + (sorted.data() - from));
  });
}

}  // namespace

void Sorter::Sort(std::span<const SortList> lists, ThreadPool& pool) {
  counts_.resize(pool.threads() * kBuckets);
  int64_t total = 0;
  for (const SortList& list : lists) total += list.size;
  const auto chunks_of = [&](const SortList& list) {
    if (list.size * pool.threads() * 2 <= total) return int64_t{1};
    return std::clamp<int64_t>(list.size / kPairsPerThread, 1, pool.threads());
  };

  const auto sort_alone = [&](int64_t i) {
    const SortList& list = lists[i];
    if (list.size <= kLongestInsertionSort) {
      InsertionSort(list.pairs, list.size);
    } else if (chunks_of(list) == 1) {
      std::array<uint32_t, kBuckets> counts;
      RadixSort(list, 1, counts.data(), pool);
    }
  };
  if (total >= 2 * kPairsPerThread) {
    pool.Run(std::ssize(lists), sort_alone);
  } else {
    for (int64_t i = 0; i < std::ssize(lists); ++i) sort_alone(i);
  }
  for (const SortList& list : lists) {
    const int64_t chunks = chunks_of(list);
    if (chunks > 1) RadixSort(list, chunks, counts_.data(), pool);
  }
}

}  // namespace embedshard::kernels::cpu
