#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "kernels/backend.h"

namespace embedshard::kernels {

// The CPU's kernels, held to a GPU's rules, so that code which breaks them fails without a GPU.
// Work runs only in Wait. Device memory faults at any other time, and kernels refuse memory
// that the back end did not allocate.
class DeferredBackend final : public Backend {
 public:
  // Tests set these while the back end is idle.
  absl::Status next_apply;                    // What the next Apply returns, if it is a failure.
  std::function<absl::Status()> before_wait;  // Its failure is Wait's.
  std::function<absl::Status(uintptr_t)> run_stream;  // The work that Follow waits for.
  std::function<bool(size_t, Memory)> may_allocate;   // False means that memory is short.

  size_t queued() const { return queue_.size(); }
  size_t device_bytes() const { return Total(allocations_); }
  size_t pinned_bytes() const { return Total(pinned_); }

  std::string device() const override { return "deferred"; }
  std::string description() const override { return "a test's"; }
  absl::StatusOr<MemoryUsage> Usage() const override { return cpu_->Usage(); }
  absl::StatusOr<Buffer> Allocate(size_t bytes, Memory memory) override;
  std::unique_ptr<Region> NewRegion(Memory memory) override;
  bool is_host() const override { return false; }
  absl::Status CopyNow(const void* from, void* to, size_t bytes) override;
  absl::StatusOr<std::unique_ptr<Ferry>> NewFerry() override;  // Its copies run only in Finish.
  absl::Status Copy(const void* from, void* to, size_t bytes) override;
  absl::Status Follow(uintptr_t stream) override {
    return Enqueue([this, stream] { return run_stream ? run_stream(stream) : absl::OkStatus(); });
  }
  absl::Status Lead(uintptr_t /*stream*/) override { return absl::OkStatus(); }
  absl::Status Screen(std::span<const ConstMatrixView> matrices, std::span<std::byte> alarm,
                      uintptr_t stream) override;
  absl::StatusOr<bool> CheckJagged(const JaggedCheck& check,
                                   std::span<KeySummary> summaries) override;
  absl::Status Wait() override;
  absl::Status Mark() override;
  absl::StatusOr<std::vector<double>> TakeIntervals() override;
  absl::Status InitializeSlots(std::span<const Initialization> lists) override;
  absl::StatusOr<std::vector<Verdict>> Check(std::span<const ArrayCheck> checks) override;
  absl::Status CopyRows(std::span<const RowCopy> copies) override;
  absl::Status CopyBlocks(std::span<const BlockCopy> copies) override;
  absl::Status Lookup(const Batch& batch, std::span<const MatrixView> outputs) override;
  std::unique_ptr<Plan> NewPlan() override { return cpu_->NewPlan(); }
  absl::Status MakePlan(const Batch& batch, Plan& plan) override;
  absl::Status Apply(const Batch& batch, const Plan& plan,
                     std::span<const ConstMatrixView> gradients,
                     std::span<const TableStep> steps) override;
  absl::Status SumGradients(const Batch& batch, const Plan& plan,
                            std::span<const ConstMatrixView> gradients,
                            std::span<const MatrixView> sums) override;
  absl::Status IdWeightGradients(const Batch& batch, std::span<const ConstMatrixView> gradients,
                                 std::span<float* const> results) override;
  absl::Status Deduplicate(std::span<const Deduplication> lists) override;
  absl::Status Partition(std::span<const Partitioning> lists) override;
  absl::Status Run(std::span<const Operation> operations) override;

 private:
  size_t Total(const std::map<char*, size_t, std::less<>>& known) const;
  absl::Status Enqueue(std::function<absl::Status()> work);
  void Protect(int protection);
  void ExpectOnDevice(const void* data) const;
  // Checks the batch, and returns a function that gives a copy of it.
  std::function<Batch()> Keep(const Batch& batch) const;

  const std::unique_ptr<Backend> cpu_ = *OpenBackend("cpu", 1);
  std::vector<std::function<absl::Status()>> queue_;
  mutable std::mutex mutex_;
  std::map<char*, size_t, std::less<>> allocations_;
  std::map<char*, size_t, std::less<>> pinned_;
  std::recursive_mutex unprotected_;  // Held while device memory can be touched.
};

}  // namespace embedshard::kernels
