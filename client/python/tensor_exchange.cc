#include "client/python/tensor_exchange.h"

#include <cstdint>

namespace embedshard::python {

namespace nb = nanobind;

// DLManagedTensorVersioned, from major version 1 of dlpack.h.
struct TensorExchange::Managed {
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(Managed*);
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};

// The start of its DLPackExchangeAPI.
struct TensorExchange::Functions {
  uint32_t major;
  uint32_t minor;
  const void* previous;
  void (*allocate)();
  int (*borrow)(void* object, Managed** result);
};

TensorExchange::TensorExchange() {
  constexpr const char* kCapsule = "dlpack_exchange_api";
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!torch.is_valid()) return;
  type_ = nb::getattr(torch, "Tensor", nb::none());
  const nb::object capsule = nb::getattr(type_, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsule) == 0) return;
  const auto* table = static_cast<const Functions*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
  if (table->major != 1) return;
  is_negated_ = type_.attr("is_neg");
  storage_offset_ = type_.attr("storage_offset");
  functions_ = table;
}

TensorExchange::~TensorExchange() {
  for (Managed* const managed : borrowed_) {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
}

const nb::dlpack::dltensor* TensorExchange::Borrow(nb::handle array) {
  if (functions_ == nullptr || !array.type().is(type_)) return nullptr;
  if (nb::cast<bool>(is_negated_(array))) return nullptr;  // DLPack would drop the sign.
  Managed* managed = nullptr;
  if (functions_->borrow(array.ptr(), &managed) != 0) {
    PyErr_Clear();
    return nullptr;
  }
  const nb::dlpack::dltensor& tensor = borrowed_.emplace_back(managed)->tensor;
  // A slice of a tensor with no memory has its offset for an address.
  const uint64_t offset = nb::cast<uint64_t>(storage_offset_(array)) * (tensor.dtype.bits / 8);
  const uint64_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  return offset > 0 && address == offset ? nullptr : &tensor;
}

}  // namespace embedshard::python
