#include "client/python/arrays.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/python/errors.h"
#include "client/python/gil.h"
#include "kernels/rules/half.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;
using Code = nb::dlpack::dtype_code;
using Tensor = nb::dlpack::dltensor;

constexpr nb::dlpack::dtype TypeOf(Code code, uint8_t bits) {
  return {static_cast<uint8_t>(code), bits, 1};
}

Failure WrongType(nb::dlpack::dtype type, const char* what, const char* wanted) {
  std::string name = absl::StrCat("DLPack's code ", type.code);
  for (const auto& [code, text] :
       {std::pair{Code::Int, "int"}, std::pair{Code::UInt, "uint"}, std::pair{Code::Float, "float"},
        std::pair{Code::Bfloat, "bfloat"}, std::pair{Code::Complex, "complex"}}) {
    if (type == TypeOf(code, type.bits)) name = absl::StrCat(text, type.bits);
  }
  if (type == TypeOf(Code::Bool, type.bits)) name = "bool";
  return BadInput(absl::StrFormat("%s has type %s, want %s", what, name, wanted));
}

DType FloatType(nb::dlpack::dtype type, const char* what) {
  if (type == TypeOf(Code::Float, 32)) return DType::kFloat32;
  if (type == TypeOf(Code::Float, 16)) return DType::kFloat16;
  if (type == TypeOf(Code::Bfloat, 16)) return DType::kBFloat16;
  throw WrongType(type, what, "float32, float16 or bfloat16");
}

// Libraries give any stride to a dimension that has no second element. This makes those contiguous.
MatrixView LayoutOf(const Tensor& tensor) {
  MatrixView matrix{.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                    .rows = tensor.shape[0],
                    .cols = tensor.ndim == 2 ? tensor.shape[1] : 1};
  if (tensor.strides == nullptr) return matrix;
  if (matrix.rows > 1 && matrix.cols > 0) matrix.row_stride = tensor.strides[0];
  if (matrix.cols > 1 && matrix.rows > 0) matrix.col_stride = tensor.strides[1];
  return matrix;
}

Array ArrayOf(const Tensor& tensor, const char* what, int max_ndim) {
  if (tensor.ndim < 1 || tensor.ndim > max_ndim) {
    throw BadInput(absl::StrFormat("%s has %d dimensions, want %d", what, tensor.ndim, max_ndim));
  }
  const int device = tensor.device.device_type;
  if (device != nb::device::cpu::value && device != nb::device::cuda_host::value &&
      device != nb::device::cuda::value) {
    throw BadInput(
        absl::StrFormat("%s is on DLPack's device type %d, want the CPU or CUDA", what, device));
  }
  const Array array{.matrix = LayoutOf(tensor),
                    .gpu = device == nb::device::cuda::value ? tensor.device.device_id : kHost,
                    .wide = tensor.dtype.bits == 64};
  const auto address = reinterpret_cast<uintptr_t>(array.matrix.data);
  if (!array.empty() && (address == 0 || address % std::max(tensor.dtype.bits / 8, 1) != 0)) {
    throw BadInput(
        absl::StrFormat("%s is at address %#x, want memory aligned to one element", what, address));
  }
  return array;
}

// True if `export` has to convert it first.
bool NeedsConverting(const Tensor& tensor) {
  if (tensor.dtype == TypeOf(Code::Float, 64)) return true;
  const bool integers = tensor.dtype.code == static_cast<uint8_t>(Code::Int) ||
                        tensor.dtype.code == static_cast<uint8_t>(Code::UInt);
  return integers && tensor.ndim == 1 && LayoutOf(tensor).row_stride != 1;
}

// It is kept for good: an import, even of a module that is loaded, takes microseconds.
nb::handle ArraysModule() {
  static nb::handle module;
  if (!module.is_valid()) module = nb::module_::import_("embedshard._arrays").release();
  return module;
}

}  // namespace

Arrays::Arrays() : module_(ArraysModule()) {}

Tensor Arrays::Export(nb::handle array, const char* what, bool is_output) {
  const std::optional<Tensor> borrowed = exchange_.Borrow(array);
  if (borrowed && !NeedsConverting(*borrowed)) return *borrowed;

  nb::object exported;
  try {
    exported = module_.attr("export")(array, is_output);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw BadInput(absl::StrCat(what, " cannot be used: ", nb::str(error.value()).c_str()));
  }
  nb::ndarray<> writable;
  nb::ndarray<nb::ro>& held = exported_.emplace_back();
  if (!(is_output ? nb::try_cast(exported, writable, false)
                  : nb::try_cast(exported, held, false))) {
    throw BadInput(absl::StrFormat("%s cannot be used: want a%s array of numbers in native order",
                                   what, is_output ? " writable" : "n"));
  }
  if (is_output) held = nb::ndarray<nb::ro>(writable);
  // NOLINTBEGIN(*-const-cast): DLPack's struct has no const, and only an output is written.
  return {.data = const_cast<void*>(held.data()),
          .device = {held.device_type(), held.device_id()},
          .ndim = static_cast<int32_t>(held.ndim()),
          .dtype = held.dtype(),
          .shape = const_cast<int64_t*>(held.shape_ptr()),
          .strides = const_cast<int64_t*>(held.stride_ptr())};
  // NOLINTEND(*-const-cast)
}

Array Arrays::Import(nb::handle array, const char* what, Role role) {
  const Tensor tensor = Export(array, what, role == Role::kOutput);
  const bool is_vector = role == Role::kIndices || role == Role::kFloats;
  Array result = ArrayOf(tensor, what, is_vector ? 1 : 2);
  MatrixView& matrix = result.matrix;
  // Libraries give an array of an empty list any type.
  if (result.empty() && role != Role::kOutput) return result;
  if (role != Role::kIndices) {
    matrix.dtype = FloatType(tensor.dtype, what);
  } else if (tensor.dtype != nb::dtype<int64_t>() && tensor.dtype != nb::dtype<int32_t>() &&
             tensor.dtype != nb::dtype<uint64_t>()) {
    throw WrongType(tensor.dtype, what, "int32, int64 or uint64");
  }
  if (result.empty()) return result;

  const bool usable = !is_vector || (matrix.row_stride == 1 && matrix.dtype == DType::kFloat32);
  only_gpu_ = usable && only_gpu_.value_or(result.gpu) == result.gpu ? result.gpu : kHost;
  bytes_ += matrix.rows * matrix.cols * (tensor.dtype.bits / 8);
  return result;
}

Array Arrays::ImportIndices(nb::handle array, const char* what) {
  return Import(array, what, Role::kIndices);
}

Array Arrays::ImportFloats(nb::handle array, const char* what) {
  return Import(array, what, Role::kFloats);
}

Array Arrays::ImportInput(nb::handle array, const char* what) {
  return Import(array, what, Role::kInput);
}

Array Arrays::ImportOutput(nb::handle array, const char* what) {
  const Array output = Import(array, what, Role::kOutput);
  const MatrixView& matrix = output.matrix;
  if (matrix.col_stride != 1 || std::abs(matrix.row_stride) < matrix.cols) {
    throw BadInput(absl::StrFormat("%s has strides %d and %d, want contiguous, separate rows", what,
                                   matrix.row_stride, matrix.col_stride));
  }
  return output;
}

int Arrays::BestGpu() const {
  const int gpu = OnlyGpu();
  if (gpu == kHost) return kHost;
  return bytes_ > nb::cast<int64_t>(module_.attr("MIRRORED_BYTES")) ? gpu : kHost;
}

Device Arrays::DeviceOf(int gpu) {
  if (gpu == kHost) return {};
  auto stream = streams_.find(gpu);
  if (stream == streams_.end()) {
    const std::optional<uintptr_t> known = exchange_.StreamOf(gpu);
    stream =
        streams_.emplace(gpu, known ? *known : nb::cast<uintptr_t>(module_.attr("stream")(gpu)))
            .first;
  }
  return {gpu, stream->second};
}

HostMirror& Arrays::HostMirrorOf(int gpu) {
  auto mirror = mirrors_.find(gpu);
  if (mirror == mirrors_.end()) {
    DeviceOf(gpu);  // Run needs its stream.
    mirror = mirrors_.emplace(gpu, LeaseHostMirror(gpu)).first;
  }
  return *mirror->second;
}

std::byte* Arrays::Allocate(int gpu, size_t bytes) {
  kernels::Backend& backend = HostMirrorOf(gpu).backend();
  return gpu_copies_.emplace_back(ValueOf(backend.Allocate(bytes, kernels::Memory::kDevice)))
      .data();
}

template <typename T>
IndexView Arrays::IndicesOf(const Array& array, int gpu) {
  const MatrixView& layout = array.matrix;
  const auto* data = static_cast<const T*>(layout.data);
  if (array.gpu != gpu) {
    const auto [first, count] = ExtentOf(layout);
    const void* const host =
        ValueOf(HostMirrorOf(array.gpu).Input(data + first, count * sizeof(T)));
    data = static_cast<const T*>(host) - first;
  }
  if (layout.row_stride == 1) return {data, layout.rows};
  std::vector<int64_t>& copy = index_copies_.emplace_back(layout.rows);
  before_.emplace_back([&copy, data, stride = layout.row_stride] {
    for (int64_t i = 0; i < std::ssize(copy); ++i) copy[i] = data[i * stride];
  });
  return copy;
}

IndexView Arrays::Indices(const Array& array, int gpu) {
  if (array.empty()) return {};
  return array.wide ? IndicesOf<int64_t>(array, gpu) : IndicesOf<int32_t>(array, gpu);
}

std::span<const float> Arrays::Floats(const Array& array, int gpu) {
  if (array.empty()) return {};
  const ConstMatrixView column = Input(array, gpu);
  if (column.dtype == DType::kFloat32 && column.row_stride == 1) {
    return {static_cast<const float*>(column.data), static_cast<size_t>(column.rows)};
  }
  std::vector<float>& copy = float_copies_.emplace_back(column.rows);
  before_.emplace_back([&copy, column] {
    for (int64_t i = 0; i < column.rows; ++i) {
      copy[i] = kernels::LoadElement(column.data, column.dtype, i * column.row_stride);
    }
  });
  return copy;
}

ConstMatrixView Arrays::Input(const Array& array, int gpu) {
  ConstMatrixView view = array.matrix;
  if (array.gpu == gpu || array.empty()) return view;
  if (array.gpu != kHost) view = ValueOf(HostMirrorOf(array.gpu).Input(view));
  if (gpu == kHost) return view;

  const Extent extent = ExtentOf(view);
  const int64_t start = extent.first * SizeOf(view.dtype);
  const size_t bytes = extent.count * SizeOf(view.dtype);
  std::byte* const copy = Allocate(gpu, bytes);
  before_.emplace_back([&backend = HostMirrorOf(gpu).backend(),
                        from = static_cast<const std::byte*>(view.data) + start, copy, bytes] {
    Check(backend.Copy(from, copy, bytes));
    Check(backend.Wait());
  });
  view.data = copy - start;
  return view;
}

MatrixView Arrays::Output(const Array& array, int gpu) {
  MatrixView view = array.matrix;
  if (array.gpu == gpu || array.empty()) return view;
  if (array.gpu != kHost) view = ValueOf(HostMirrorOf(array.gpu).Output(view));
  if (gpu == kHost) return view;

  if (view.row_stride != view.cols) {
    throw BadInput("an output that is not on the device of its ids must be contiguous");
  }
  std::byte* const copy = Allocate(gpu, view.bytes());
  after_.emplace_back([&backend = HostMirrorOf(gpu).backend(), copy, view] {
    Check(backend.Copy(copy, view.data, view.bytes()));
    Check(backend.Wait());
  });
  view.data = copy;
  return view;
}

absl::Status Arrays::Run(absl::FunctionRef<absl::Status()> work) {
  return WithoutGil([&] {
    for (const auto& [gpu, mirror] : mirrors_) Check(mirror->Fetch(streams_.at(gpu)));
    for (const std::function<void()>& copy : before_) copy();
    absl::Status status = work();
    if (!status.ok()) return status;
    for (const std::function<void()>& copy : after_) copy();
    for (const auto& [gpu, mirror] : mirrors_) Check(mirror->Deliver());
    return status;
  });
}

}  // namespace embedshard::python
