// The start of a run sum: a block turns its tile into tasks, each a few terms of one run.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/run_sum_segment.cuh"

namespace embedshard::kernels::cuda {

inline constexpr int kLargestTile = kWarpSize * kWarpSize;

// Where a sum goes.
enum class Outcome : uint8_t { kNone, kFinish, kHead, kTail, kSlot };

struct alignas(8) Task {
  Task() = default;
  __device__ Task(uint32_t begin, uint32_t end, Outcome outcome, uint32_t target)
      : packed(begin | end << 12 | static_cast<uint32_t>(outcome) << 24), target(target) {}

  // Of terms or, in a join, of slots.
  __device__ uint32_t begin() const { return packed & 0xFFFU; }
  __device__ uint32_t end() const { return packed >> 12 & 0xFFFU; }
  __device__ Outcome outcome() const { return static_cast<Outcome>(packed >> 24); }

  uint32_t packed;
  uint32_t target;  // The run's key, or a piece's slot.
};

// Equal neighbours in the list, and then the one term that stands for them all.
union TileTerm {
  struct {
    Entry entry;
    uint32_t repeats;
  } found;
  Term term;
};

// A block's dynamic shared memory: this, then a term and a task for each entry of the tile.
//
// A short run is one task. A long one is cut into pieces, whose sums wait in slots for a join. The
// order of tasks and slots varies from launch to launch, and what each adds up does not.
template <int kQuads>
struct TileTasks {
  static size_t Bytes(size_t entries) {
    return sizeof(TileTasks) + entries * (sizeof(TileTerm) + sizeof(Task));
  }

  __device__ TileTerm* terms() { return reinterpret_cast<TileTerm*>(this + 1); }
  __device__ Task* tasks(uint32_t entries) { return reinterpret_cast<Task*>(terms() + entries); }

  // The whole block must call it. The task for a run of one term is light. Those lie apart from the
  // others, so that the tasks of one warp take about as long as each other.
  template <typename Segment>
  __device__ __forceinline__ void Make(const Segment& segment, uint32_t tile) {
    if (threadIdx.x == 0) heavy = light = slots_used = join_count = unwanted = next = 0;
    const uint32_t start = tile * segment.tile_size;
    const uint32_t counts = FindRuns(segment.source, start,
                                     min(start + segment.tile_size, segment.terms), segment.terms);
    const uint32_t run_count = counts >> 16;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < (counts & 0xFFFFU); i += kBlockThreads) {
      const auto [entry, repeats] = terms()[i].found;
      Term term = segment.source.Resolve(entry);
      term.factor *= static_cast<float>(repeats);
      terms()[i].term = term;
    }

    // There is a slot for each group, and so for each piece of at least this many terms.
    const uint32_t piece = (((counts & 0xFFFFU) - 1) << segment.sum_lane_bits) / kBlockThreads + 1;
    Task* const all = tasks(segment.tile_size);
#pragma unroll 1
    for (uint32_t run = threadIdx.x; run < run_count; run += kBlockThreads) {
      const uint32_t key = segment.source.KeyOf(runs.names[run]);
      const uint32_t begin = runs.starts[run];
      const uint32_t length = runs.starts[run + 1] - begin;
      const bool is_last = run == run_count - 1;
      Outcome outcome = is_last && goes_on ? Outcome::kTail : Outcome::kFinish;
      if (run == 0 && began_before) outcome = Outcome::kHead;
      if (!segment.sink.Wants(key)) outcome = Outcome::kNone;
      if (run == 0) segment.edges[tile].head = outcome == Outcome::kHead ? key : kNoRow;
      if (is_last) segment.edges[tile].tail = outcome == Outcome::kTail ? key : kNoRow;

      const Task whole(begin, begin + length, outcome, key);
      if (outcome == Outcome::kNone) {
        if (!is_last || !goes_on) atomicAdd(&unwanted, 1);
      } else if (length == 1) {
        all[segment.tile_size - 1 - atomicAdd(&light, 1)] = whole;
      } else if (length < 2 * piece) {
        all[atomicAdd(&heavy, 1)] = whole;
      } else {
        const uint32_t pieces = length / piece;
        const uint32_t slot = atomicAdd(&slots_used, pieces);
        const uint32_t join = atomicAdd(&join_count, 1);
        joins[join] = Task(slot, slot + pieces, outcome, key);
        long_runs[join] = Task(begin, begin + length, outcome, atomicAdd(&heavy, pieces));
      }
    }
    __syncthreads();
    if (threadIdx.x == 0) segment.sink.Count(run_count - goes_on - unwanted);
    if (join_count == 0) return;

    // A warp cuts a long run into its pieces.
#pragma unroll 1
    for (uint32_t j = threadIdx.x / kWarpSize; j < join_count; j += kBlockThreads / kWarpSize) {
      const Task run = long_runs[j];
      const uint32_t length = run.end() - run.begin();
      const uint32_t pieces = joins[j].end() - joins[j].begin();
      const uint32_t size = length / pieces;
      const auto edge = [&](uint32_t i) {
        return run.begin() + i * size + min(i, length - size * pieces);
      };
#pragma unroll 1
      for (uint32_t i = threadIdx.x % kWarpSize; i < pieces; i += kWarpSize) {
        all[run.target + i] = Task(edge(i), edge(i + 1), Outcome::kSlot, joins[j].begin() + i);
      }
    }
    __syncthreads();
  }

  // Task `index` of `heavy + light`, the heavy ones first.
  __device__ Task At(uint32_t index, uint32_t entries) {
    return tasks(entries)[index < heavy ? index : entries - 1 - (index - heavy)];
  }

  union {
    Quad slots[kQuads][kBlockThreads];
    struct {
      uint32_t names[kLargestTile];
      uint16_t starts[kLargestTile + 1];
    } runs;
  };
  Task joins[kBlockThreads / 2];
  Task long_runs[kBlockThreads / 2];  // Of each join: its terms, and its first piece's task.
  uint32_t warp_counts[kWarpSize];
  uint32_t heavy;
  uint32_t light;
  uint32_t slots_used;
  uint32_t join_count;
  uint32_t unwanted;  // Runs that end here and have no task.
  uint32_t next;      // Tasks that warps have drawn, after their first.
  bool began_before;  // Of the first run.
  bool goes_on;       // Of the last.

 private:
  // Fills in the terms and `runs` for entries [start, end) of `count`, and returns the number of
  // terms, with that of runs in the upper half. Equal neighbours, which an id that is repeated
  // within a bag gives, become one term with a multiple of the factor.
  template <typename Source>
  __device__ __forceinline__ uint32_t FindRuns(const Source& source, uint32_t start, uint32_t end,
                                               uint32_t count) {
    constexpr int kRounds = kLargestTile / kBlockThreads;
    constexpr int kWarps = kBlockThreads / kWarpSize;
    const uint32_t lane = threadIdx.x % kWarpSize;
    const uint32_t warp = threadIdx.x / kWarpSize;
    const uint32_t first = start + threadIdx.x;

    Entry entries[kRounds] = {};
    uint32_t runs_before[kRounds] = {};
#pragma unroll
    for (int n = 0; n < kRounds; ++n) {
      const uint32_t position = first + n * kBlockThreads;
      if (position >= end) continue;
      entries[n] = source.At(position);
      runs_before[n] = source.RunBefore(position, entries[n]);
    }
    if (threadIdx.x == kBlockThreads - 1) {
      const uint32_t position = min(end, count - 1);
      const Entry entry = source.At(position);
      goes_on = source.RunBefore(position, entry) == entry.run && end < count;
    }
    if (threadIdx.x == 0) began_before = runs_before[0] == entries[0].run;

    // A warp merges within its 32 entries. A lane that begins a term learns how many it stands for.
    uint32_t repeats[kRounds] = {};
    uint32_t places[kRounds] = {};
    if (lane < kRounds) warp_counts[lane * kWarps + warp] = 0;
    __syncwarp();
    const auto begins_run = [&](int n) {
      return runs_before[n] != entries[n].run || (n == 0 && threadIdx.x == 0);
    };
#pragma unroll
    for (int n = 0; n < kRounds; ++n) {
      if (start + n * kBlockThreads >= end) break;
      const bool present = first + n * kBlockThreads < end;
      const bool same_origin =
          __shfl_up_sync(kWholeWarp, entries[n].origin, 1) == entries[n].origin;
      const bool repeat = present && lane != 0 && same_origin && !begins_run(n);
      const uint32_t merged = __ballot_sync(kWholeWarp, repeat);
      const uint32_t new_terms = __ballot_sync(kWholeWarp, present && !repeat);
      const uint32_t new_runs = __ballot_sync(kWholeWarp, present && begins_run(n));
      const uint32_t earlier = (1U << lane) - 1;
      if (present && !repeat) repeats[n] = __ffs(~(merged >> lane >> 1));
      places[n] = __popc(new_terms & earlier) | __popc(new_runs & earlier) << 16;
      if (lane == 0) warp_counts[n * kWarps + warp] = __popc(new_terms) | __popc(new_runs) << 16;
    }
    __syncthreads();

    const uint32_t up_to = SumUpToLane(warp_counts[lane]);
    const uint32_t before = up_to - warp_counts[lane];
    const uint32_t counts = __shfl_sync(kWholeWarp, up_to, kWarpSize - 1);
#pragma unroll
    for (int n = 0; n < kRounds; ++n) {
      const uint32_t place = places[n] + __shfl_sync(kWholeWarp, before, n * kWarps + warp);
      if (repeats[n] == 0) continue;
      terms()[place & 0xFFFFU].found = {entries[n], repeats[n]};
      if (!begins_run(n)) continue;
      runs.names[place >> 16] = entries[n].run;
      runs.starts[place >> 16] = static_cast<uint16_t>(place);
    }
    if (threadIdx.x == 0) runs.starts[counts >> 16] = static_cast<uint16_t>(counts);
    __syncthreads();
    return counts;
  }
};

}  // namespace embedshard::kernels::cuda
