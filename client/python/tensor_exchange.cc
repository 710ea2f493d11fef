#include "client/python/tensor_exchange.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace embedshard::python {

namespace {

namespace nb = nanobind;

// What is needed of PyTorch. It is kept for good, as finding it takes microseconds.
struct Torch {
  nb::handle type;
  nb::handle is_negated;
  nb::handle storage_offset;
  const DLPackExchangeAPI* functions = nullptr;
};

// Null until a PyTorch that has the table has been imported. The caller has the GIL.
const Torch* FindTorch() {
  constexpr const char* kCapsule = "dlpack_exchange_api";
  static Torch found;
  if (found.functions != nullptr) return &found;
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!torch.is_valid()) return nullptr;
  nb::object type = nb::getattr(torch, "Tensor", nb::none());
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsule) == 0) return nullptr;
  const auto* table =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
  if (table->header.version.major != DLPACK_MAJOR_VERSION) return nullptr;
  found = {nb::object(type).release(), nb::getattr(type, "is_neg").release(),
           nb::getattr(type, "storage_offset").release(), table};
  return &found;
}

}  // namespace

TensorExchange::~TensorExchange() {
  for (DLManagedTensorVersioned* const managed : borrowed_) {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
}

std::optional<nb::dlpack::dltensor> TensorExchange::Borrow(nb::handle array) {
  const Torch* const torch = FindTorch();
  if (torch == nullptr || !array.type().is(torch->type)) return std::nullopt;
  if (nb::cast<bool>(torch->is_negated(array))) return std::nullopt;  // DLPack would drop the sign.
  DLManagedTensorVersioned* managed = nullptr;
  if (torch->functions->managed_tensor_from_py_object_no_sync(array.ptr(), &managed) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const DLTensor& tensor = borrowed_.emplace_back(managed)->dl_tensor;
  // A slice of a tensor with no memory has its offset for an address.
  const uint64_t offset =
      nb::cast<uint64_t>(torch->storage_offset(array)) * (tensor.dtype.bits / 8);
  const uint64_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  if (offset > 0 && address == offset) return std::nullopt;
  return std::bit_cast<nb::dlpack::dltensor>(tensor);  // nanobind has its own name for it.
}

std::optional<uintptr_t> TensorExchange::StreamOf(int gpu) const {
  constexpr uintptr_t kLegacyStream = 1;  // CUDA's name for the default one.
  const auto is_there = [gpu](const DLManagedTensorVersioned* managed) {
    const DLDevice device = managed->dl_tensor.device;
    return device.device_type == kDLCUDA && device.device_id == gpu;
  };
  if (std::ranges::none_of(borrowed_, is_there)) return std::nullopt;
  void* stream = nullptr;
  if (FindTorch()->functions->current_work_stream(kDLCUDA, gpu, &stream) != 0) {
    throw nb::python_error();
  }
  return stream == nullptr ? kLegacyStream : reinterpret_cast<uintptr_t>(stream);
}

}  // namespace embedshard::python
