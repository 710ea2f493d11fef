#include "client/python/gpus.h"

#include <nanobind/ndarray.h>
#include <unistd.h>

#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/python/errors.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;

struct Pool {
  const pid_t process = getpid();
  std::map<int, std::vector<std::unique_ptr<HostMirror>>> idle;
};

// Never destroyed: CUDA may have shut down by the time that statics are.
Pool& ThePool() {
  static Pool* const pool = new Pool;
  return *pool;
}

}  // namespace

void ReturnHostMirror::operator()(HostMirror* mirror) const {
  mirror->Reset();
  ThePool().idle[gpu].emplace_back(mirror);
}

HostMirrorLease LeaseHostMirror(int gpu) {
  if (ThePool().process != getpid()) {
    throw Failure(absl::FailedPreconditionError(
        "CUDA cannot be used in a forked child; start the process with 'spawn'"));
  }
  std::vector<std::unique_ptr<HostMirror>>& idle = ThePool().idle[gpu];
  if (idle.empty()) {
    idle.push_back(
        std::make_unique<HostMirror>(ValueOf(kernels::OpenBackend(absl::StrCat("cuda:", gpu)))));
  }
  HostMirrorLease lease(idle.back().release(), {gpu});
  idle.pop_back();
  return lease;
}

nb::object EmptyOnGpu(int gpu, const std::vector<size_t>& shape) {
  size_t bytes = sizeof(float);
  for (const size_t size : shape) bytes *= size;
  auto buffer = std::make_unique<kernels::Buffer>(
      ValueOf(LeaseHostMirror(gpu)->backend().Allocate(bytes, kernels::Memory::kDevice)));
  auto* const data = buffer->data<float>();
  const nb::capsule owner(
      buffer.release(), [](void* owned) noexcept { delete static_cast<kernels::Buffer*>(owned); });
  return nb::cast(nb::ndarray<nb::array_api, float>(data, shape.size(), shape.data(), owner,
                                                    nullptr, nb::dtype<float>(),
                                                    nb::device::cuda::value, gpu));
}

}  // namespace embedshard::python
