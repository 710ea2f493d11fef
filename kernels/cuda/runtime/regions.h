#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/region.h"

namespace embedshard::kernels::cuda {

std::unique_ptr<Region> NewRegion(int device, Memory memory);

}  // namespace embedshard::kernels::cuda
