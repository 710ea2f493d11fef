#include "client/python/host_mirror.h"

#include <algorithm>
#include <cstdlib>

#include "base/status_macros.h"

namespace embedshard::python {
namespace {

// More than a training step needs. One upload of a whole table must not pin its size for good.
constexpr int64_t kMostKept = int64_t{1} << 30;

size_t BytesOf(const ConstMatrixView& matrix) {
  return static_cast<size_t>(matrix.rows * matrix.cols * SizeOf(matrix.dtype));
}

MatrixView ContiguousLike(const ConstMatrixView& matrix, void* data) {
  return {data, matrix.dtype, matrix.rows, matrix.cols};
}

}  // namespace

Extent ExtentOf(const ConstMatrixView& matrix) {
  if (matrix.rows == 0 || matrix.cols == 0) return {};
  const int64_t down = (matrix.rows - 1) * matrix.row_stride;
  const int64_t across = (matrix.cols - 1) * matrix.col_stride;
  return {std::min<int64_t>(down, 0) + std::min<int64_t>(across, 0),
          std::abs(down) + std::abs(across) + 1};
}

absl::StatusOr<void*> HostMirror::Take(kernels::BlockPool& pool, size_t bytes) {
  ES_ASSIGN_OR_RETURN(kernels::Loan loan, pool.Borrow(static_cast<int64_t>(bytes)));
  return loans_.emplace_back(std::move(loan))->data();
}

absl::StatusOr<const void*> HostMirror::Input(const void* data, size_t bytes) {
  if (bytes == 0) return nullptr;
  ES_ASSIGN_OR_RETURN(void* const host, Take(host_, bytes));
  downloads_.push_back({data, host, bytes});
  return host;
}

absl::StatusOr<ConstMatrixView> HostMirror::Input(const ConstMatrixView& matrix) {
  ConstMatrixView view = matrix;
  // A matrix that is contiguous, transposed or broadcast travels as it lies.
  if (ExtentOf(matrix).count > matrix.rows * matrix.cols) {
    ES_ASSIGN_OR_RETURN(void* const packed, Take(device_, BytesOf(matrix)));
    packs_.push_back({.from = matrix, .to = ContiguousLike(matrix, packed)});
    view = packs_.back().to;
  }
  const Extent extent = ExtentOf(view);
  const int64_t size = SizeOf(view.dtype);
  const std::byte* const first = static_cast<const std::byte*>(view.data) + extent.first * size;
  ES_ASSIGN_OR_RETURN(const void* const host, Input(first, extent.count * size));
  view.data = static_cast<const std::byte*>(host) - extent.first * size;
  return view;
}

absl::StatusOr<MatrixView> HostMirror::Output(const MatrixView& matrix) {
  const size_t bytes = BytesOf(matrix);
  if (bytes == 0) return ContiguousLike(matrix, nullptr);
  ES_ASSIGN_OR_RETURN(void* const host, Take(host_, bytes));
  void* target = matrix.data;
  if (matrix.row_stride != matrix.cols || matrix.col_stride != 1) {
    ES_ASSIGN_OR_RETURN(target, Take(device_, bytes));
    unpacks_.push_back({.from = ContiguousLike(matrix, target), .to = matrix});
  }
  uploads_.push_back({host, target, bytes});
  return ContiguousLike(matrix, host);
}

absl::Status HostMirror::Enqueue(const std::vector<Copy>& copies) {
  for (const auto& [from, to, bytes] : copies) ES_RETURN_IF_ERROR(backend_->Copy(from, to, bytes));
  return absl::OkStatus();
}

absl::Status HostMirror::Fetch(uintptr_t stream) {
  ES_RETURN_IF_ERROR(backend_->Follow(stream));
  if (downloads_.empty()) return absl::OkStatus();  // The round trip overlaps the stream's work.
  absl::Status status = backend_->CopyRows(packs_);
  if (status.ok()) status = Enqueue(downloads_);
  status.Update(backend_->Wait());
  return status;
}

absl::Status HostMirror::Deliver() {
  if (uploads_.empty()) return absl::OkStatus();
  absl::Status status = Enqueue(uploads_);
  if (status.ok()) status = backend_->CopyRows(unpacks_);
  status.Update(backend_->Wait());
  return status;
}

void HostMirror::Reset() {
  packs_.clear();
  downloads_.clear();
  uploads_.clear();
  unpacks_.clear();
  loans_.clear();
  for (kernels::BlockPool* pool : {&host_, &device_}) {
    if (pool->held_bytes() > kMostKept) pool->Trim();
  }
}

}  // namespace embedshard::python
