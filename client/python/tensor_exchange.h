#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace embedshard::python {

// Borrows PyTorch's tensors through DLPack's table of C functions, which runs no Python code and
// makes no capsule. It keeps them alive.
class TensorExchange {
 public:
  TensorExchange() = default;
  TensorExchange(const TensorExchange&) = delete;
  TensorExchange& operator=(const TensorExchange&) = delete;
  ~TensorExchange();

  // None unless `array` is a plain tensor that can be borrowed in this way.
  std::optional<nanobind::dlpack::dltensor> Borrow(nanobind::handle array);

  // PyTorch's current stream. None unless a tensor on that GPU has been borrowed.
  std::optional<uintptr_t> StreamOf(int gpu) const;

 private:
  std::vector<DLManagedTensorVersioned*> borrowed_;
};

}  // namespace embedshard::python
