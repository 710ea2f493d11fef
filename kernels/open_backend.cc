#include <filesystem>
#include <random>
#include <string>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "kernels/backend.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/runtime/host_limits.h"
#include "kernels/cpu/runtime/host_memory.h"

#ifdef EMBEDSHARD_WITH_CUDA
#include "kernels/cuda/cuda_backend.h"
#endif

namespace embedshard::kernels {
namespace {

#ifdef EMBEDSHARD_WITH_CUDA
absl::StatusOr<int> CountGpus() { return cuda::CountDevices(); }
absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(int index) { return cuda::OpenCudaBackend(index); }
#else
absl::Status NoCudaSupport() {
  return absl::FailedPreconditionError(
      "this build has no CUDA support; install the CUDA Toolkit and build again, or use device "
      "'cpu'");
}
absl::StatusOr<int> CountGpus() {
  std::error_code ignored;
  if (std::filesystem::exists("/dev/nvidiactl", ignored)) return NoCudaSupport();
  return 0;
}
absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(int /*index*/) { return NoCudaSupport(); }
#endif

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(std::string_view device, int cpu_threads) {
  const std::string name(device);
  if (name == "cpu") return cpu::OpenCpuBackend(cpu_threads);
  if (name == "auto") {
    const absl::StatusOr<int> gpus = CountGpus();
    if (!gpus.ok()) return gpus.status();
    if (*gpus == 0) return cpu::OpenCpuBackend(cpu_threads);
    return OpenGpu(0);
  }
  int index = 0;
  if (name == "cuda" ||
      (absl::StartsWith(name, "cuda:") && absl::SimpleAtoi(name.substr(5), &index) && index >= 0)) {
    return OpenGpu(index);
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("got device '%s', want 'auto', 'cpu' or 'cuda:N'", name));
}

uint64_t HashSalt() {
  static const uint64_t kSalt = [] {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>()(device);
  }();
  return kSalt;
}

int64_t FreeHostBytes() { return cpu::AllocatableBytes(); }

int64_t TotalHostBytes() { return cpu::ReadHostMemory().total_bytes; }

absl::StatusOr<Buffer> AllocateOnHost(size_t bytes) { return cpu::AllocateHost(bytes); }

int GpuCount() { return CountGpus().value_or(0); }

}  // namespace embedshard::kernels
