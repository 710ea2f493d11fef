#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/ferry.h"

namespace embedshard::kernels::cuda {

absl::StatusOr<std::unique_ptr<Ferry>> NewFerry(int device);

}  // namespace embedshard::kernels::cuda
