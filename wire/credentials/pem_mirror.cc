#include "wire/credentials/pem_mirror.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <map>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/descriptor.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "wire/credentials/token_file.h"

namespace embedshard::wire {
namespace {

constexpr std::chrono::milliseconds kInterval(500);

struct Mirror {
  // Swaps a whole new file in under the descriptor's number, so no reader sees a part of it.
  absl::Status Refresh(const std::string& path) {
    ES_ASSIGN_OR_RETURN(std::string read, ReadPem(path, what));
    if (read == text) return absl::OkStatus();
    Descriptor fresh(memfd_create("embedshard-pem", MFD_CLOEXEC));
    if (!fresh || write(fresh.get(), read.data(), read.size()) != std::ssize(read) ||
        (copy && dup3(fresh.get(), copy.get(), O_CLOEXEC) < 0)) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("cannot copy %s '%s': %s", what, path, std::strerror(errno)));
    }
    if (!copy) copy = std::move(fresh);
    text = std::move(read);
    return absl::OkStatus();
  }

  const char* what;
  std::function<void(const absl::Status&)> complain;
  Descriptor copy;
  std::string text;
  absl::Status last_refresh;
};

class Mirrors {
 public:
  // Never destroyed, so its thread need not stop.
  Mirrors() {
    std::thread([this] { Follow(); }).detach();
  }

  absl::StatusOr<std::string> Add(const std::string& path, Mirror wanted) {
    const MutexLock lock(mutex_);
    Mirror& mirror = mirrors_.try_emplace(path, std::move(wanted)).first->second;
    if (absl::Status status = mirror.Refresh(path); !status.ok()) {
      if (!mirror.copy) mirrors_.erase(path);
      return status;
    }
    return absl::StrCat("/proc/self/fd/", mirror.copy.get());
  }

 private:
  [[noreturn]] void Follow() {
    while (true) {
      std::this_thread::sleep_for(kInterval);
      const MutexLock lock(mutex_);
      for (auto& [path, mirror] : mirrors_) {
        const absl::Status status = mirror.Refresh(path);
        if (!status.ok() && status != mirror.last_refresh && mirror.complain)
          mirror.complain(status);
        mirror.last_refresh = status;
      }
    }
  }

  Mutex mutex_;
  std::map<std::string, Mirror> mirrors_ ABSL_GUARDED_BY(mutex_);  // By path.
};

}  // namespace

absl::StatusOr<std::string> MirrorPem(const std::string& path, const char* what,
                                      std::function<void(const absl::Status&)> complain) {
  static auto* const mirrors = new Mirrors;
  std::error_code error;
  const std::string absolute = std::filesystem::absolute(path, error);
  ES_ASSIGN_OR_RETURN(std::string mirror, mirrors->Add(error ? path : absolute,
                                                       {what, std::move(complain), Descriptor()}));
  ES_RETURN_IF_ERROR(ReadPem(mirror, what).status());  // There may be no /proc.
  return mirror;
}

absl::StatusOr<std::string> ReadPem(const std::string& path, const char* what) {
  ES_ASSIGN_OR_RETURN(std::string text, ReadSecret(path, what));
  if (absl::StrContains(text, "-----BEGIN ") && absl::StrContains(text, "-----END ")) return text;
  return absl::InvalidArgumentError(absl::StrFormat("%s '%s' is not a PEM file", what, path));
}

}  // namespace embedshard::wire
