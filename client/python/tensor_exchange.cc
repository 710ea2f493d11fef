#include "client/python/tensor_exchange.h"

#include <bit>
#include <cstdint>

namespace embedshard::python {

namespace nb = nanobind;

TensorExchange::TensorExchange() {
  constexpr const char* kCapsule = "dlpack_exchange_api";
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!torch.is_valid()) return;
  type_ = nb::getattr(torch, "Tensor", nb::none());
  const nb::object capsule = nb::getattr(type_, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsule) == 0) return;
  const auto* table =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
  if (table->header.version.major != DLPACK_MAJOR_VERSION) return;
  is_negated_ = type_.attr("is_neg");
  storage_offset_ = type_.attr("storage_offset");
  functions_ = table;
}

TensorExchange::~TensorExchange() {
  for (DLManagedTensorVersioned* const managed : borrowed_) {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
}

std::optional<nb::dlpack::dltensor> TensorExchange::Borrow(nb::handle array) {
  if (functions_ == nullptr || !array.type().is(type_)) return std::nullopt;
  if (nb::cast<bool>(is_negated_(array))) return std::nullopt;  // DLPack would drop the sign.
  DLManagedTensorVersioned* managed = nullptr;
  if (functions_->managed_tensor_from_py_object_no_sync(array.ptr(), &managed) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const DLTensor& tensor = borrowed_.emplace_back(managed)->dl_tensor;
  // A slice of a tensor with no memory has its offset for an address.
  const uint64_t offset = nb::cast<uint64_t>(storage_offset_(array)) * (tensor.dtype.bits / 8);
  const uint64_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  if (offset > 0 && address == offset) return std::nullopt;
  return std::bit_cast<nb::dlpack::dltensor>(tensor);  // nanobind has its own name for it.
}

}  // namespace embedshard::python
