#pragma once

#include <cstdint>
#include <string_view>

namespace embedshard {

// XXH3's 64 bits.
uint64_t Checksum(std::string_view bytes);

}  // namespace embedshard
