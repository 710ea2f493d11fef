#pragma once

#include <cstdint>

namespace embedshard::kernels::cpu {

// The vector instructions to use: the best that the processor has, or only those that every
// processor of its family has. Both give the same bits.
enum class Instructions : uint8_t { kBest, kBaseline };

}  // namespace embedshard::kernels::cpu
