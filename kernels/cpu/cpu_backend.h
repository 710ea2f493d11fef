#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cpu/runtime/instructions.h"

namespace embedshard::kernels::cpu {

// A back end that does its work before each call returns. `threads` of 0 means one for each core
// that the process may use.
std::unique_ptr<Backend> OpenCpuBackend(int threads,
                                        Instructions instructions = Instructions::kBest);

}  // namespace embedshard::kernels::cpu
