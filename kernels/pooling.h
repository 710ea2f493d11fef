#pragma once

#include <cstdint>

namespace embedshard {

// How the rows of a bag become one. With kNone there are no bags.
enum class Pooling : uint8_t { kNone, kSum, kMean, kMax };

}  // namespace embedshard
