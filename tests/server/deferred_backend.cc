#include "tests/server/deferred_backend.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <array>
#include <cstring>

#include "base/status_macros.h"

namespace embedshard::kernels {
namespace {

template <typename T>
std::vector<T> CopyOf(std::span<const T> values) {
  return {values.begin(), values.end()};
}

// For work that a GPU does in any order.
template <typename T>
std::vector<T> Reversed(std::span<const T> values) {
  return {values.rbegin(), values.rend()};
}

// Has a new address after each growth.
class MovingRegion final : public Region {
 public:
  MovingRegion(Backend& backend, Memory memory) : backend_(backend), memory_(memory) {}

  absl::Status Grow(size_t bytes) override {
    if (bytes <= size()) return absl::OkStatus();
    ES_ASSIGN_OR_RETURN(Buffer larger, backend_.Allocate(bytes, memory_));
    if (size() > 0) {
      ES_RETURN_IF_ERROR(backend_.Wait());
      ES_RETURN_IF_ERROR(backend_.CopyNow(data(), larger.data(), size()));
    }
    buffer_ = std::move(larger);
    data_ = buffer_.data();
    size_ = bytes;
    return absl::OkStatus();
  }

 private:
  Backend& backend_;
  const Memory memory_;
  Buffer buffer_;
};

}  // namespace

size_t DeferredBackend::Total(const std::map<char*, size_t, std::less<>>& known) const {
  const std::lock_guard lock(mutex_);
  size_t total = 0;
  for (const auto& [data, bytes] : known) total += bytes;
  return total;
}

absl::StatusOr<Buffer> DeferredBackend::Allocate(size_t bytes, Memory memory) {
  if (bytes == 0) return Buffer();
  if (may_allocate && !may_allocate(bytes, memory))
    return absl::ResourceExhaustedError("no memory");
  auto& known = memory == Memory::kPinned ? pinned_ : allocations_;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return absl::ResourceExhaustedError("no memory");
  std::memset(data, 0xFF, bytes);  // NaN in every type.
  if (memory == Memory::kDevice) mprotect(data, bytes, PROT_NONE);
  const std::lock_guard lock(mutex_);
  known[static_cast<char*>(data)] = bytes;
  return Buffer(data, bytes, [this, &known, bytes](void* owned) {
    const std::lock_guard freeing(mutex_);
    known.erase(static_cast<char*>(owned));
    munmap(owned, bytes);
  });
}

void DeferredBackend::Protect(int protection) {
  const std::lock_guard lock(mutex_);
  for (const auto& [data, bytes] : allocations_) mprotect(data, bytes, protection);
}

void DeferredBackend::ExpectOnDevice(const void* data) const {
  if (data == nullptr) return;
  const std::lock_guard lock(mutex_);
  const auto* address = static_cast<const char*>(data);
  const auto holds = [address](const auto& known) {
    auto allocation = known.upper_bound(address);
    if (allocation == known.begin()) return false;
    --allocation;
    return address <= allocation->first + allocation->second;
  };
  EXPECT_TRUE(holds(allocations_) || holds(pinned_)) << "a kernel was given pageable memory";
}

std::function<Batch()> DeferredBackend::Keep(const Batch& batch) const {
  for (const TableView& table : batch.tables) ExpectOnDevice(table.weights.data);
  for (const Feature& feature : batch.features) {
    ExpectOnDevice(feature.ids.data());
    ExpectOnDevice(feature.offsets.data());
    ExpectOnDevice(feature.id_weights);
    ExpectOnDevice(feature.mean_counts);
  }
  return [tables = CopyOf(batch.tables), features = CopyOf(batch.features)] {
    return Batch{tables, features};
  };
}

absl::Status DeferredBackend::Enqueue(std::function<absl::Status()> work) {
  queue_.push_back(std::move(work));
  return absl::OkStatus();
}

absl::Status DeferredBackend::Wait() {
  absl::Status status = before_wait ? before_wait() : absl::OkStatus();
  const std::lock_guard lock(unprotected_);
  Protect(PROT_READ | PROT_WRITE);
  for (const auto& work : std::exchange(queue_, {})) status.Update(work());
  Protect(PROT_NONE);
  return status;
}

std::unique_ptr<Region> DeferredBackend::NewRegion(Memory memory) {
  return std::make_unique<MovingRegion>(*this, memory);
}

absl::Status DeferredBackend::CopyNow(const void* from, void* to, size_t bytes) {
  const std::lock_guard lock(unprotected_);
  Protect(PROT_READ | PROT_WRITE);
  if (bytes > 0) std::memcpy(to, from, bytes);
  Protect(PROT_NONE);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Ferry>> DeferredBackend::NewFerry() {
  class LateFerry final : public Ferry {
   public:
    explicit LateFerry(Backend& backend) : backend_(backend) {}

    absl::Status Start(int slot, const void* from, void* to, size_t bytes) override {
      if (copies_[slot]) return absl::InternalError("the slot's last copy has not been finished");
      copies_[slot] = [=, this] { return backend_.CopyNow(from, to, bytes); };
      return absl::OkStatus();
    }

    absl::Status Finish(int slot) override {
      return copies_[slot] ? std::exchange(copies_[slot], nullptr)() : absl::OkStatus();
    }

   private:
    Backend& backend_;
    std::array<std::function<absl::Status()>, kSlots> copies_;
  };
  return std::make_unique<LateFerry>(*this);
}

absl::Status DeferredBackend::Copy(const void* from, void* to, size_t bytes) {
  return Enqueue([=, this] { return cpu_->Copy(from, to, bytes); });
}

absl::Status DeferredBackend::Mark() {
  return Enqueue([this] { return cpu_->Mark(); });
}

absl::StatusOr<std::vector<double>> DeferredBackend::TakeIntervals() {
  if (!queue_.empty()) ES_RETURN_IF_ERROR(Wait());
  return cpu_->TakeIntervals();
}

absl::Status DeferredBackend::InitializeSlots(std::span<const Initialization> lists) {
  for (const Initialization& list : lists) ExpectOnDevice(list.table.weights.data);
  return Enqueue([this, lists = Reversed(lists)] { return cpu_->InitializeSlots(lists); });
}

absl::Status DeferredBackend::CopyRows(std::span<const RowCopy> copies) {
  for (const RowCopy& copy : copies) {
    ExpectOnDevice(copy.from.data);
    ExpectOnDevice(copy.to.data);
    ExpectOnDevice(copy.from_rows.data());
    ExpectOnDevice(copy.to_rows.data());
  }
  return Enqueue([this, copies = Reversed(copies)] { return cpu_->CopyRows(copies); });
}

absl::Status DeferredBackend::CopyBlocks(std::span<const BlockCopy> copies) {
  for (const BlockCopy& copy : copies) {
    ExpectOnDevice(copy.from);
    ExpectOnDevice(copy.to);
    const auto bits = reinterpret_cast<uintptr_t>(copy.from) |
                      reinterpret_cast<uintptr_t>(copy.to) | static_cast<uintptr_t>(copy.bytes);
    EXPECT_EQ(bits % 4, 0) << "a block is not made of whole words";
  }
  return Enqueue([this, copies = Reversed(copies)] { return cpu_->CopyBlocks(copies); });
}

absl::StatusOr<std::vector<Verdict>> DeferredBackend::Check(std::span<const ArrayCheck> checks) {
  for (const ArrayCheck& check : checks) {
    if (const auto* ids = std::get_if<IdCheck>(&check)) {
      ExpectOnDevice(ids->ids.data());
      ExpectOnDevice(ids->rows.data());
    } else if (const auto* offsets = std::get_if<OffsetCheck>(&check)) {
      ExpectOnDevice(offsets->offsets.data());
      ExpectOnDevice(offsets->mean_counts);
      ExpectOnDevice(offsets->copy);
    } else {
      ExpectOnDevice(std::get<FiniteCheck>(check).matrix.data);
    }
  }
  absl::StatusOr<std::vector<Verdict>> verdicts;
  ES_RETURN_IF_ERROR(Enqueue([&] {
    verdicts = cpu_->Check(checks);
    return absl::OkStatus();
  }));
  ES_RETURN_IF_ERROR(Wait());
  return verdicts;
}

absl::Status DeferredBackend::Screen(std::span<const ConstMatrixView> matrices,
                                     std::span<std::byte> alarm, uintptr_t stream) {
  return Enqueue([=, this, all = CopyOf(matrices)] { return cpu_->Screen(all, alarm, stream); });
}

absl::StatusOr<bool> DeferredBackend::CheckJagged(const JaggedCheck& check,
                                                  std::span<KeySummary> summaries) {
  for (const void* data : std::initializer_list<const void*>{
           check.ids.data(), check.offsets.data(), check.id_weights, check.id_limits,
           check.ids_copy.data(), check.offsets_copy, check.weights_copy}) {
    ExpectOnDevice(data);
  }
  absl::StatusOr<bool> passed;
  ES_RETURN_IF_ERROR(
      Enqueue([&] { return (passed = cpu_->CheckJagged(check, summaries)).status(); }));
  ES_RETURN_IF_ERROR(Wait());
  return passed;
}

absl::Status DeferredBackend::Lookup(const Batch& batch, std::span<const MatrixView> outputs) {
  for (const MatrixView& output : outputs) ExpectOnDevice(output.data);
  return Enqueue([this, batch = Keep(batch), outputs = CopyOf(outputs)] {
    return cpu_->Lookup(batch(), outputs);
  });
}

absl::Status DeferredBackend::MakePlan(const Batch& batch, Plan& plan) {
  return Enqueue([this, batch = Keep(batch), &plan] { return cpu_->MakePlan(batch(), plan); });
}

absl::Status DeferredBackend::Apply(const Batch& batch, const Plan& plan,
                                    std::span<const ConstMatrixView> gradients,
                                    std::span<const TableStep> steps) {
  ES_RETURN_IF_ERROR(std::exchange(next_apply, absl::OkStatus()));
  for (const ConstMatrixView& gradient : gradients) ExpectOnDevice(gradient.data);
  for (const TableStep& step : steps) ExpectOnDevice(step.rows_updated);
  return Enqueue([this, batch = Keep(batch), &plan, gradients = CopyOf(gradients),
                  steps = CopyOf(steps)] { return cpu_->Apply(batch(), plan, gradients, steps); });
}

absl::Status DeferredBackend::SumGradients(const Batch& batch, const Plan& plan,
                                           std::span<const ConstMatrixView> gradients,
                                           std::span<const MatrixView> sums) {
  for (const ConstMatrixView& gradient : gradients) ExpectOnDevice(gradient.data);
  for (const MatrixView& sum : sums) ExpectOnDevice(sum.data);
  return Enqueue(
      [this, batch = Keep(batch), &plan, gradients = CopyOf(gradients), sums = CopyOf(sums)] {
        return cpu_->SumGradients(batch(), plan, gradients, sums);
      });
}

absl::Status DeferredBackend::IdWeightGradients(const Batch& batch,
                                                std::span<const ConstMatrixView> gradients,
                                                std::span<float* const> results) {
  for (const ConstMatrixView& gradient : gradients) ExpectOnDevice(gradient.data);
  for (const float* result : results) ExpectOnDevice(result);
  return Enqueue(
      [this, batch = Keep(batch), gradients = CopyOf(gradients), results = CopyOf(results)] {
        return cpu_->IdWeightGradients(batch(), gradients, results);
      });
}

absl::Status DeferredBackend::Deduplicate(std::span<const Deduplication> lists) {
  for (const Deduplication& list : lists) {
    ExpectOnDevice(list.ids.data());
    ExpectOnDevice(list.unique.data());
    ExpectOnDevice(list.frequencies);
    ExpectOnDevice(list.inverse);
  }
  return Enqueue([this, lists = CopyOf(lists)] { return cpu_->Deduplicate(lists); });
}

absl::Status DeferredBackend::Partition(std::span<const Partitioning> lists) {
  for (const Partitioning& list : lists) {
    for (const void* data : std::initializer_list<const void*>{
             list.ids.data(), list.offsets.data(), list.id_weights, list.sorted_ids.data(),
             list.sorted_weights, list.places, list.bag_sizes, list.sorted_offsets}) {
      ExpectOnDevice(data);
    }
  }
  return Enqueue([this, lists = CopyOf(lists)] { return cpu_->Partition(lists); });
}

absl::Status DeferredBackend::Run(std::span<const Operation> operations) {
  return Enqueue([this, operations = Reversed(operations)] { return cpu_->Run(operations); });
}

}  // namespace embedshard::kernels
