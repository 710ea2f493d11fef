// What Linux lets this process use. `root` is where /proc and /sys are found.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace embedshard::kernels::cpu {

struct HostMemory {
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;  // Counts the page cache that the kernel can drop.
};

// The tightest of the host's memory and the limits of the process's control groups, v1 or v2.
HostMemory ReadHostMemory(const std::filesystem::path& root = "/");

// The cores in the affinity mask, or the control groups' CPU quota, rounded up, if that is less.
int UsableCores(const std::filesystem::path& root = "/");

std::string ProcessorName();

}  // namespace embedshard::kernels::cpu
