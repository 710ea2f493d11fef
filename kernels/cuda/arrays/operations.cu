#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/cuda/arrays/operations.h"
#include "kernels/cuda/runtime/segments.cuh"

namespace embedshard::kernels::cuda {
namespace {

template <typename Functor>
struct alignas(8) OperationSegment {
  // A block that counts ranks takes enough slots to pay for merging its counts.
  static constexpr int kBlockItems = (std::is_same_v<Functor, CountRanks> ? 32 : 2) * kBlockThreads;

  int64_t blocks() const { return DivideUp(count, kBlockItems); }

  Functor operation;
  int64_t count;
};

// A block takes consecutive indices, and its threads take them in turn.
template <typename Functor>
__global__ void __launch_bounds__(kBlockThreads)
    OperationKernel(SegmentList<OperationSegment<Functor>> list) {
  constexpr int kItems = OperationSegment<Functor>::kBlockItems;
  const auto [segment, block] = list.FindShared();
  const int64_t begin = int64_t{block} * kItems + threadIdx.x;
  const int64_t end = min(segment.count, (int64_t{block} + 1) * kItems);
  if constexpr (std::is_same_v<Functor, CountRanks>) {
    __shared__ int32_t buckets[CountRanks::kBuckets];
    for (int b = threadIdx.x; b < CountRanks::kBuckets; b += kBlockThreads) buckets[b] = 0;
    __syncthreads();
    for (int64_t i = begin; i < end; i += kBlockThreads) {
      if (const int bucket = segment.operation.Bucket(i); bucket >= 0)
        atomicAdd(buckets + bucket, 1);
    }
    __syncthreads();
    for (int b = threadIdx.x; b < CountRanks::kBuckets; b += kBlockThreads) {
      if (buckets[b] != 0) atomicAdd(segment.operation.buckets + b, buckets[b]);
    }
  } else {
    for (int64_t i = begin; i < end; i += kBlockThreads) segment.operation(i);
  }
}

template <typename Functor>
absl::Status RunKind(std::span<const Operation> operations, bool& begun, Queue& queue) {
  std::vector<OperationSegment<Functor>> segments;
  for (const Operation& any : operations) {
    const auto* const operation = std::get_if<Functor>(&any);
    if (operation != nullptr && operation->count() > 0) {
      segments.push_back({*operation, operation->count()});
    }
  }
  if (segments.empty()) return absl::OkStatus();
  const absl::Status status =
      LaunchSegments(OperationKernel<Functor>, segments, "running a small kernel", queue);
  // Once another kind has changed something, no failure may pass for a harmless one.
  return std::exchange(begun, true) && !status.ok() ? absl::InternalError(status.message())
                                                    : status;
}

template <typename... Functors>
absl::Status RunKinds(std::span<const std::variant<Functors...>> operations, Queue& queue) {
  absl::Status status;
  bool begun = false;
  (status.Update(status.ok() ? RunKind<Functors>(operations, begun, queue) : status), ...);
  return status;
}

}  // namespace

absl::Status Run(std::span<const Operation> operations, Queue& queue) {
  return RunKinds(operations, queue);
}

}  // namespace embedshard::kernels::cuda
