#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/status_macros.h"
#include "wire/payload.h"

namespace embedshard::wire {

// One call's turn on a device's queue. What it borrows is held until the queue is empty, however
// the call ends. The caller makes sure that turns do not overlap.
class Work {
 public:
  explicit Work(Pools& pools) : pools_(pools) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work() {
    if (!left_running_) backend().Wait().IgnoreError();
  }

  kernels::Backend& backend() const { return pools_.backend(); }
  Pools& pools() const { return pools_; }

  void Hold(kernels::Loan loan) { held_.push_back(std::move(loan)); }

  // Lets the turn end before its work has. The caller keeps the result until the queue is empty.
  [[nodiscard]] std::vector<kernels::Loan> LeaveRunning() {
    left_running_ = true;
    return std::move(held_);
  }
  bool left_running() const { return left_running_; }

  // Gives the arrays device memory. To keep them longer than the work, pass `keeper`.
  absl::Status Borrow(const kernels::Carving& carving,
                      std::vector<kernels::Loan>* keeper = nullptr) {
    ES_ASSIGN_OR_RETURN(kernels::Loan loan, carving.Borrow(pools_.device()));
    if (keeper != nullptr) keeper->push_back(loan);
    Hold(std::move(loan));
    return absl::OkStatus();
  }

  // Zeros that both kernels and the host can reach. Read what a kernel writes only after a Wait.
  template <typename T>
  absl::StatusOr<std::span<T>> Pinned(size_t count) {
    ES_ASSIGN_OR_RETURN(kernels::Loan loan, pools_.pinned().Borrow(count * sizeof(T)));
    const std::span values(loan->buffer.template data<T>(), count);
    std::ranges::fill(values, T());
    Hold(std::move(loan));
    return values;
  }

  // Counters that kernels add to on the device, and that Read then brings to `values`.
  struct Counters {
    int32_t* on_device = nullptr;
    std::span<int32_t> values;
  };

  absl::StatusOr<Counters> NewCounters(size_t count) {
    Counters counters;
    ES_ASSIGN_OR_RETURN(counters.values, Pinned<int32_t>(count));
    kernels::Carving carving;
    carving.Add(counters.on_device, static_cast<int64_t>(count));
    ES_RETURN_IF_ERROR(Borrow(carving));
    ES_RETURN_IF_ERROR(
        backend().Copy(counters.values.data(), counters.on_device, counters.values.size_bytes()));
    return counters;
  }

  absl::Status Read(const Counters& counters) const {
    ES_RETURN_IF_ERROR(StartRead(counters));
    return backend().Wait();
  }
  // The values are there after the next wait.
  absl::Status StartRead(const Counters& counters) const {
    return backend().Copy(counters.on_device, counters.values.data(), counters.values.size_bytes());
  }

 private:
  Pools& pools_;
  std::vector<kernels::Loan> held_;
  bool left_running_ = false;
};

}  // namespace embedshard::wire
