#include "kernels/cpu/runtime/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace embedshard::kernels::cpu {
namespace {

using Path = std::filesystem::path;

// The number that is word `index` of the file. Nothing if the file is missing or says "max".
std::optional<int64_t> ReadNumber(const Path& path, int index = 0) {
  std::ifstream file(path);
  int64_t value = 0;
  for (int i = 0; i <= index; ++i) file >> value;
  return file ? std::optional(value) : std::nullopt;
}

// The number after `name`, in a file of lines that start with a name and a number.
std::optional<int64_t> ReadField(const Path& path, const std::string& name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string word;
    int64_t value = 0;
    if (absl::StartsWith(line, name) && std::istringstream(line) >> word >> value && word == name) {
      return value;
    }
  }
  return std::nullopt;
}

struct Group {
  Path folder;
  bool v2 = false;
};

// The process's groups for `controller`, and their ancestors, whose limits bind too. Inside a
// container some of the folders do not exist, and the topmost is the container's own.
std::vector<Group> GroupsOf(const Path& root, const std::string& controller) {
  std::vector<Group> groups;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool v2 = fields[1].empty();
    if (!v2 && !absl::StrContains("," + fields[1] + ",", "," + controller + ",")) continue;
    Path folder = root / "sys/fs/cgroup" / (v2 ? "" : controller);
    groups.push_back({folder, v2});
    for (const Path& name : Path(fields[2]).relative_path()) groups.push_back({folder /= name, v2});
  }
  return groups;
}

}  // namespace

HostMemory ReadHostMemory(const Path& root) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const std::optional<int64_t> total_kib = ReadField(root / "proc/meminfo", "MemTotal:");
  const std::optional<int64_t> free_kib = ReadField(root / "proc/meminfo", "MemAvailable:");
  HostMemory memory{.total_bytes = total_kib ? *total_kib * 1024 : sysconf(_SC_PHYS_PAGES) * page,
                    .free_bytes = free_kib ? *free_kib * 1024 : sysconf(_SC_AVPHYS_PAGES) * page};
  const int64_t host_bytes = memory.total_bytes;

  for (const auto& [folder, v2] : GroupsOf(root, "memory")) {
    const int64_t limit =
        ReadNumber(folder / (v2 ? "memory.max" : "memory.limit_in_bytes")).value_or(host_bytes);
    if (limit >= host_bytes) continue;
    int64_t used =
        ReadNumber(folder / (v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
    for (const std::string cache : {"inactive_file", "active_file"}) {
      used -= ReadField(folder / "memory.stat", v2 ? cache : "total_" + cache).value_or(0);
    }
    memory.total_bytes = std::min(memory.total_bytes, limit);
    memory.free_bytes = std::min(memory.free_bytes, limit - std::clamp<int64_t>(used, 0, limit));
  }
  return memory;
}

int UsableCores(const Path& root) {
  cpu_set_t mask;
  int64_t cores = sched_getaffinity(0, sizeof(mask), &mask) == 0
                      ? CPU_COUNT(&mask)
                      : static_cast<int>(std::thread::hardware_concurrency());
  for (const auto& [folder, v2] : GroupsOf(root, "cpu")) {
    const int64_t quota = ReadNumber(folder / (v2 ? "cpu.max" : "cpu.cfs_quota_us")).value_or(0);
    const int64_t period =
        (v2 ? ReadNumber(folder / "cpu.max", 1) : ReadNumber(folder / "cpu.cfs_period_us"))
            .value_or(0);
    if (quota > 0 && period > 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

std::string ProcessorName() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (absl::StartsWith(line, "model name")) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return "CPU";
}

}  // namespace embedshard::kernels::cpu
