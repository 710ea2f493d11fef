#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/python/gpus.h"
#include "client/python/tensor_exchange.h"
#include "embedshard/client/table.h"
#include "kernels/views.h"

namespace embedshard::python {

// A caller's array, where it lies. A vector counts as a matrix of one column.
struct Array {
  bool empty() const { return matrix.rows == 0 || matrix.cols == 0; }

  MatrixView matrix;  // For integers, only its layout holds.
  int gpu = kHost;
  bool wide = true;  // For integers: int64, not int32.
};

// The arrays of one call, which it keeps alive. Import them, choose the device on which the C++
// client works, and view each there. A view may be used only inside Run.
class Arrays {
 public:
  Arrays();

  // An array that does not fit is a Failure that names `what`.
  Array ImportIndices(nanobind::handle array, const char* what);
  Array ImportFloats(nanobind::handle array, const char* what);
  Array ImportInput(nanobind::handle array, const char* what);
  Array ImportOutput(nanobind::handle array, const char* what);

  // The GPU that has all of those, if the client can use them as they are. Otherwise kHost.
  int OnlyGpu() const { return only_gpu_.value_or(kHost); }
  // The same, but only if they are large enough to repay the launches for separate features.
  int BestGpu() const;
  Device DeviceOf(int gpu);  // With the caller's current stream.

  // `gpu` is kHost or OnlyGpu().
  IndexView Indices(const Array& array, int gpu);
  std::span<const float> Floats(const Array& array, int gpu);
  // On any device. An array that is elsewhere gets a stand-in.
  ConstMatrixView Input(const Array& array, int gpu);
  MatrixView Output(const Array& array, int gpu);

  // Without the GIL: fills the inputs' stand-ins, does `work`, and delivers the outputs. Returns
  // the status of `work`, and throws any other failure.
  absl::Status Run(absl::FunctionRef<absl::Status()> work);

 private:
  enum class Role : uint8_t { kIndices, kFloats, kInput, kOutput };

  nanobind::dlpack::dltensor Export(nanobind::handle array, const char* what, bool is_output);
  Array Import(nanobind::handle array, const char* what, Role role);
  HostMirror& HostMirrorOf(int gpu);
  std::byte* Allocate(int gpu, size_t bytes);
  template <typename T>
  IndexView IndicesOf(const Array& array, int gpu);

  const nanobind::handle module_;
  TensorExchange exchange_;
  std::list<nanobind::ndarray<nanobind::ro>> exported_;

  std::optional<int> only_gpu_;  // Of the arrays so far; kHost if they must meet there.
  int64_t bytes_ = 0;

  Streams streams_;
  std::map<int, HostMirrorLease> mirrors_;
  std::list<std::vector<int64_t>> index_copies_;
  std::list<std::vector<float>> float_copies_;
  std::vector<kernels::Buffer> gpu_copies_;
  // Fill those copies once the mirrors have fetched, and empty them before the mirrors deliver.
  std::vector<std::function<void()>> before_;
  std::vector<std::function<void()>> after_;
};

}  // namespace embedshard::python
