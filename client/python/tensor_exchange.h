#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <vector>

namespace embedshard::python {

// Borrows PyTorch's tensors through DLPack's table of C functions, which runs no Python code and
// makes no capsule. It keeps them alive.
class TensorExchange {
 public:
  TensorExchange();
  TensorExchange(const TensorExchange&) = delete;
  TensorExchange& operator=(const TensorExchange&) = delete;
  ~TensorExchange();

  // None unless `array` is a plain tensor that can be borrowed in this way.
  std::optional<nanobind::dlpack::dltensor> Borrow(nanobind::handle array);

 private:
  nanobind::object type_;
  nanobind::object is_negated_;
  nanobind::object storage_offset_;
  const DLPackExchangeAPI* functions_ = nullptr;
  std::vector<DLManagedTensorVersioned*> borrowed_;
};

}  // namespace embedshard::python
