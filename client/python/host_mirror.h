#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/block_pool.h"

namespace embedshard::python {

// Where the elements of a matrix lie: `count` elements that start `first` elements after its data.
struct Extent {
  int64_t first = 0;
  int64_t count = 0;
};
Extent ExtentOf(const ConstMatrixView& matrix);

// Gives the arrays of one call on one GPU stand-ins in pinned host memory. Name every array, then
// Fetch, use the stand-ins, Deliver, and Reset for the next call, which reuses the memory. Neither
// Fetch nor Deliver leaves work under way, even if it fails. One thread at a time may call it.
class HostMirror {
 public:
  explicit HostMirror(std::unique_ptr<kernels::Backend> backend) : backend_(std::move(backend)) {}

  kernels::Backend& backend() { return *backend_; }

  // Each returns a stand-in, which Fetch fills.
  absl::StatusOr<const void*> Input(const void* data, size_t bytes);
  absl::StatusOr<ConstMatrixView> Input(const ConstMatrixView& matrix);
  // Returns a contiguous stand-in, which Deliver copies to `matrix`.
  absl::StatusOr<MatrixView> Output(const MatrixView& matrix);

  // Reads the inputs. Neither it nor Deliver overtakes the work that is now queued on `stream`.
  absl::Status Fetch(uintptr_t stream);
  absl::Status Deliver();
  void Reset();

 private:
  struct Copy {
    const void* from;
    void* to;
    size_t bytes;
  };

  absl::StatusOr<void*> Take(kernels::BlockPool& pool, size_t bytes);
  absl::Status Enqueue(const std::vector<Copy>& copies);

  const std::unique_ptr<kernels::Backend> backend_;
  kernels::BlockPool host_{*backend_, kernels::Memory::kPinned};
  // For contiguous copies of matrices that have gaps.
  kernels::BlockPool device_{*backend_, kernels::Memory::kDevice};
  std::vector<kernels::Loan> loans_;
  std::vector<kernels::RowCopy> packs_;
  std::vector<Copy> downloads_;
  std::vector<Copy> uploads_;
  std::vector<kernels::RowCopy> unpacks_;
};

}  // namespace embedshard::python
