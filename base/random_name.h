#pragma once

#include <sys/random.h>

#include <cstdint>

namespace embedshard {

// A name that cannot be guessed or repeated, as for a table or a ticket. Never 0, which is unset.
inline uint64_t NewRandomName() {
  uint64_t name = 0;
  while (getrandom(&name, sizeof(name), 0) != sizeof(name) || name == 0) continue;
  return name;
}

}  // namespace embedshard
