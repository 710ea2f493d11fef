#include <algorithm>
#include <cstdint>

#include "kernels/cuda/arrays/matrix_items.cuh"
#include "kernels/cuda/arrays/screen.h"
#include "kernels/cuda/runtime/segments.cuh"

namespace embedshard::kernels::cuda {
namespace {

constexpr int kMatricesInALaunch = 32;  // Fits the 4 KiB of a launch's arguments.
constexpr int64_t kBlockItems = 8 * kBlockThreads;
constexpr int64_t kMostBlocks = 4096;  // For one matrix.

struct Matrices {
  MatrixItems items[kMatricesInALaunch];
};

// Row y of the grid takes matrix y, and its threads take the items in turn.
__global__ void __launch_bounds__(kBlockThreads)
    ScreenKernel(const __grid_constant__ Matrices matrices, uint8_t* alarm, int alarm_bytes) {
  const MatrixItems items = matrices.items[blockIdx.y];
  const int64_t first = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  const int64_t stride = int64_t{gridDim.x} * kBlockThreads;
  bool finite = true;
  if (items.width > 1) {
#pragma unroll 4
    for (int64_t i = first; i < items.count(); i += stride) finite &= items.VectorIsFinite(i);
  } else {
    for (int64_t i = first; i < items.count(); i += stride) finite &= !items.Examine(i).found();
  }
  if (__syncthreads_and(finite) == 0 && threadIdx.x < alarm_bytes) alarm[threadIdx.x] = 0xFF;
}

}  // namespace

absl::Status Screen(std::span<const ConstMatrixView> matrices, std::span<std::byte> alarm,
                    cudaStream_t stream) {
  while (!matrices.empty()) {
    const size_t count = std::min<size_t>(matrices.size(), kMatricesInALaunch);
    Matrices launch;
    int64_t most = 0;
    for (size_t i = 0; i < count; ++i) {
      launch.items[i] = MatrixItems(matrices[i]);
      most = std::max(most, launch.items[i].count());
    }
    matrices = matrices.subspan(count);
    if (most == 0) continue;
    const dim3 grid(std::min(DivideUp(most, kBlockItems), kMostBlocks), count);
    ScreenKernel<<<grid, kBlockThreads, 0, stream>>>(
        launch, reinterpret_cast<uint8_t*>(alarm.data()), static_cast<int>(alarm.size()));
    ES_RETURN_IF_ERROR(Launched("screening gradients"));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cuda
