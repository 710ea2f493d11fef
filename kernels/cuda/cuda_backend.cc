#include "kernels/cuda/cuda_backend.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/cuda/arrays/checker.h"
#include "kernels/cuda/arrays/copies.h"
#include "kernels/cuda/arrays/deduplicate.h"
#include "kernels/cuda/arrays/jagged_checker.h"
#include "kernels/cuda/arrays/operations.h"
#include "kernels/cuda/arrays/partition.h"
#include "kernels/cuda/arrays/rows.h"
#include "kernels/cuda/arrays/screen.h"
#include "kernels/cuda/lookup/lookup.h"
#include "kernels/cuda/runtime/code_version.h"
#include "kernels/cuda/runtime/device_scope.h"
#include "kernels/cuda/runtime/ferry.h"
#include "kernels/cuda/runtime/gpu_sharing.h"
#include "kernels/cuda/runtime/memory.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/cuda/runtime/regions.h"
#include "kernels/cuda/runtime/status.h"
#include "kernels/cuda/update/backward.h"
#include "kernels/cuda/update/id_weight_gradients.h"
#include "kernels/cuda/update/plan.h"

namespace embedshard::kernels::cuda {
namespace {

cudaStream_t ToStream(uintptr_t stream) {
  return reinterpret_cast<cudaStream_t>(stream);  // NOLINT(*-no-int-to-ptr)
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, const cudaDeviceProp& properties, std::unique_ptr<Queue> queue)
      : index_(index),
        description_(properties.name),
        sharing_(index, std::string(properties.uuid.bytes, sizeof(properties.uuid.bytes))),
        queue_(std::move(queue)) {}
  ~CudaBackend() override { Wait().IgnoreError(); }

  std::string device() const override { return absl::StrCat("cuda:", index_); }
  std::string description() const override { return description_; }
  bool is_host() const override { return false; }

  absl::StatusOr<MemoryUsage> Usage() const override {
    const DeviceScope scope(index_);
    size_t free = 0;
    size_t total = 0;
    ES_RETURN_IF_ERROR(ToStatus(cudaMemGetInfo(&free, &total), "measuring free memory"));
    return MemoryUsage{.total_bytes = static_cast<int64_t>(total),
                       .free_bytes = static_cast<int64_t>(free),
                       .scratch_bytes = queue_->scratch_bytes()};
  }

  absl::StatusOr<Buffer> Allocate(size_t bytes, Memory memory) override {
    const DeviceScope scope(index_);
    return cuda::Allocate(bytes, memory);
  }

  std::unique_ptr<Region> NewRegion(Memory memory) override {
    return cuda::NewRegion(index_, memory);
  }

  Sharing* sharing() override { return &sharing_; }

  absl::Status CopyNow(const void* from, void* to, size_t bytes) override {
    const DeviceScope scope(index_);
    return cuda::CopyNow(from, to, bytes);
  }

  absl::StatusOr<std::unique_ptr<Ferry>> NewFerry() override { return cuda::NewFerry(index_); }

  absl::Status Screen(std::span<const ConstMatrixView> matrices, std::span<std::byte> alarm,
                      uintptr_t stream) override {
    const DeviceScope scope(index_);
    return cuda::Screen(matrices, alarm, ToStream(stream));
  }

  absl::Status Copy(const void* from, void* to, size_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    const DeviceScope scope(index_);
    return ToStatus(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_->stream()),
                    "copying");
  }

  absl::Status Wait() override {
    const DeviceScope scope(index_);
    return queue_->Wait();
  }

  absl::Status Follow(uintptr_t stream) override {
    const DeviceScope scope(index_);
    // Asking costs less than an event, and leaves the queue idle.
    if (cudaStreamQuery(ToStream(stream)) == cudaSuccess) return absl::OkStatus();
    cudaGetLastError();  // Any real one comes again.
    return Order(ToStream(stream), queue_->stream());
  }
  absl::Status Lead(uintptr_t stream) override { return Order(queue_->stream(), ToStream(stream)); }

  absl::Status Mark() override {
    const DeviceScope scope(index_);
    if (marks_ == events_.size()) {
      ES_ASSIGN_OR_RETURN(Event event, NewEvent(cudaEventDefault));
      events_.push_back(std::move(event));
    }
    return ToStatus(cudaEventRecord(events_[marks_++].get(), queue_->stream()), "marking a time");
  }

  absl::StatusOr<std::vector<double>> TakeIntervals() override {
    const DeviceScope scope(index_);
    const size_t marks = std::exchange(marks_, 0);
    ES_RETURN_IF_ERROR(queue_->Wait());
    std::vector<double> seconds;
    for (size_t i = 1; i < marks; ++i) {
      float milliseconds = 0;
      ES_RETURN_IF_ERROR(
          ToStatus(cudaEventElapsedTime(&milliseconds, events_[i - 1].get(), events_[i].get()),
                   "reading a time"));
      seconds.push_back(milliseconds / 1e3);
    }
    return seconds;
  }

  absl::Status InitializeSlots(std::span<const Initialization> lists) override {
    return Enqueue([&] { return cuda::InitializeSlots(lists, *queue_); });
  }

  absl::Status CopyRows(std::span<const RowCopy> copies) override {
    return Enqueue([&] { return cuda::CopyRows(copies, *queue_); });
  }

  absl::Status CopyBlocks(std::span<const BlockCopy> copies) override {
    return Enqueue([&] { return cuda::CopyBlocks(copies, *queue_); });
  }

  absl::StatusOr<std::vector<Verdict>> Check(std::span<const ArrayCheck> checks) override {
    const DeviceScope scope(index_);
    return checker_.Check(checks, *queue_);
  }

  absl::StatusOr<bool> CheckJagged(const JaggedCheck& check,
                                   std::span<KeySummary> summaries) override {
    const DeviceScope scope(index_);
    return jagged_checker_.Check(check, summaries, *queue_);
  }

  absl::Status Lookup(const Batch& batch, std::span<const MatrixView> outputs) override {
    std::vector<FeatureLookup> short_bags;
    std::vector<FeatureLookup> long_bags;
    std::vector<FeatureLookup> by_max;
    short_bags.reserve(batch.features.size());
    for (size_t f = 0; f < batch.features.size(); ++f) {
      const Feature& feature = batch.features[f];
      if (feature.outputs() <= 0) continue;
      const FeatureLookup lookup{feature, batch.tables[feature.table], outputs[f]};
      const int64_t longest = std::min<int64_t>(feature.lengths.longest, feature.ids.size());
      if (feature.pooling == Pooling::kMax) {
        by_max.push_back(lookup);
      } else if (feature.pooling == Pooling::kNone || longest <= kLongestShortBag) {
        short_bags.push_back(lookup);
      } else {
        long_bags.push_back(lookup);
      }
    }
    return Enqueue([&] {
      ES_RETURN_IF_ERROR(PoolShortBags(short_bags, *queue_));
      ES_RETURN_IF_ERROR(PoolLongBags(long_bags, long_bag_scratch_, *queue_));
      return PoolByMax(by_max, *queue_);
    });
  }

  std::unique_ptr<Plan> NewPlan() override { return std::make_unique<SortedPlan>(*queue_); }

  absl::Status MakePlan(const Batch& batch, Plan& plan) override {
    return Enqueue([&] { return cuda::MakePlan(batch, static_cast<SortedPlan&>(plan), *queue_); });
  }

  absl::Status Apply(const Batch& batch, const Plan& plan,
                     std::span<const ConstMatrixView> gradients,
                     std::span<const TableStep> steps) override {
    const auto& sorted = static_cast<const SortedPlan&>(plan);
    return Enqueue([&] { return cuda::Apply(batch, sorted, gradients, steps, *queue_); });
  }

  absl::Status SumGradients(const Batch& batch, const Plan& plan,
                            std::span<const ConstMatrixView> gradients,
                            std::span<const MatrixView> sums) override {
    const auto& sorted = static_cast<const SortedPlan&>(plan);
    return Enqueue([&] { return cuda::SumGradients(batch, sorted, gradients, sums, *queue_); });
  }

  absl::Status IdWeightGradients(const Batch& batch, std::span<const ConstMatrixView> gradients,
                                 std::span<float* const> results) override {
    return Enqueue([&] { return cuda::IdWeightGradients(batch, gradients, results, *queue_); });
  }

  absl::Status Deduplicate(std::span<const Deduplication> lists) override {
    return Enqueue([&] { return cuda::Deduplicate(lists, absl::OkStatus, *queue_); });
  }

  absl::Status DeduplicateAndWait(std::span<const Deduplication> lists,
                                  absl::FunctionRef<absl::Status()> meanwhile) override {
    const auto between = [&] {
      ES_RETURN_IF_ERROR(meanwhile());
      return queue_->Note();
    };
    return Enqueue([&] {
      ES_RETURN_IF_ERROR(cuda::Deduplicate(lists, between, *queue_));
      return queue_->WaitForNote();
    });
  }

  absl::Status Partition(std::span<const Partitioning> lists) override {
    return Enqueue([&] { return cuda::Partition(lists, *queue_); });
  }

  absl::Status Run(std::span<const Operation> operations) override {
    return Enqueue([&] { return cuda::Run(operations, *queue_); });
  }

  absl::Status Fork() override {
    const DeviceScope scope(index_);
    return queue_->Fork();
  }

  absl::Status RunBeside(std::span<const Operation> operations) override {
    return Enqueue([&] { return queue_->Beside([&] { return cuda::Run(operations, *queue_); }); });
  }

 private:
  absl::Status Order(cudaStream_t leader, cudaStream_t follower) {
    constexpr const char* kDoing = "keeping order with the caller's stream";
    const DeviceScope scope(index_);
    if (!order_) {
      ES_ASSIGN_OR_RETURN(order_, NewEvent(cudaEventDisableTiming));
    }
    ES_RETURN_IF_ERROR(ToStatus(cudaEventRecord(order_.get(), leader), kDoing));
    return ToStatus(cudaStreamWaitEvent(follower, order_.get(), 0), kDoing);
  }

  template <typename Launch>
  absl::Status Enqueue(Launch launch) {
    const DeviceScope scope(index_);
    ES_RETURN_IF_ERROR(queue_->Throttle());
    return launch();
  }

  const int index_;
  const std::string description_;
  GpuSharing sharing_;
  const std::unique_ptr<Queue> queue_;
  Scratch long_bag_scratch_{queue_->scratch_bytes()};
  Checker checker_;
  JaggedChecker jagged_checker_;
  Event order_;
  std::vector<Event> events_;
  size_t marks_ = 0;
};

// The latest CUDA that the driver supports, as in CUDART_VERSION. 0 if there is no driver.
int DriverVersion() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : CUDART_VERSION;
}

}  // namespace

absl::StatusOr<int> CountDevices() {
  const int driver = DriverVersion();
  if (driver == 0) return 0;
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  const absl::Status status = ToStatus(error, "looking for GPUs");
  if (error == cudaErrorNoDevice || error == cudaErrorStubLibrary) return 0;
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the NVIDIA driver supports CUDA %d.%d, and this build needs CUDA %d; upgrade the driver "
        "(CUDA 12 needs 525, and CUDA 13 needs 580), or build with an older toolkit",
        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000));
  }
  if (!status.ok()) return absl::FailedPreconditionError(status.message());
  return count;
}

absl::StatusOr<std::unique_ptr<Backend>> OpenCudaBackend(int index) {
  ES_ASSIGN_OR_RETURN(const int count, CountDevices());
  if (index >= count) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "device 'cuda:%d' needs a GPU, but CUDA finds %d here; %s, or use device 'cpu'", index,
        count,
        DriverVersion() == 0
            ? "there is no libcuda.so.1: install the NVIDIA driver, or in a container check its "
              "runtime class and LD_LIBRARY_PATH"
            : "check nvidia-smi and CUDA_VISIBLE_DEVICES"));
  }
  const DeviceScope scope(index);
  if (const absl::Status opened = ToStatus(cudaSetDevice(index), "opening the GPU"); !opened.ok()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("device 'cuda:%d': %s; is it full, or reserved for another process?", index,
                        opened.message()));
  }
  cudaDeviceProp properties{};
  ES_RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&properties, index), "describing the GPU"));
  const absl::StatusOr<int> code_version = CodeVersion();
  if (absl::IsResourceExhausted(code_version.status())) return code_version.status();
  if (!code_version.ok()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s; this %s needs a build for architecture %d%d", code_version.status().message(),
        properties.name, properties.major, properties.minor));
  }
  ES_ASSIGN_OR_RETURN(std::unique_ptr<Queue> queue, Queue::Create(properties, *code_version));
  return std::make_unique<CudaBackend>(index, properties, std::move(queue));
}

}  // namespace embedshard::kernels::cuda
