#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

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

  // Null unless `array` is a plain tensor that can be borrowed in this way.
  const nanobind::dlpack::dltensor* Borrow(nanobind::handle array);

 private:
  struct Functions;
  struct Managed;

  nanobind::object type_;
  nanobind::object is_negated_;
  nanobind::object storage_offset_;
  const Functions* functions_ = nullptr;
  std::vector<Managed*> borrowed_;
};

}  // namespace embedshard::python
