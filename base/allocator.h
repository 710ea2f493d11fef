#pragma once

#include <malloc.h>

namespace embedshard {

// By default glibc returns large blocks to the system, and gRPC then faults in the pages of each
// message again, which halves its speed. This affects the whole process.
inline void KeepFreedMemory() {
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
}

}  // namespace embedshard
