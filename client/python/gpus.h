// The GPUs that hold callers' arrays. Call these with the GIL, which guards the pool.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "client/python/host_mirror.h"

namespace embedshard::python {

// Resets a mirror and puts it back in the pool.
struct ReturnHostMirror {
  void operator()(HostMirror* mirror) const;
  int gpu = 0;
};
using HostMirrorLease = std::unique_ptr<HostMirror, ReturnHostMirror>;

// A mirror that no other call is using. It is opened if there is none.
HostMirrorLease LeaseHostMirror(int gpu);

// A new float32 DLPack tensor on the GPU, for callers whose library cannot be asked for one.
nanobind::object EmptyOnGpu(int gpu, const std::vector<size_t>& shape);

}  // namespace embedshard::python
