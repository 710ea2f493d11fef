#include "server/store/file_system.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/descriptor.h"
#include "base/status_macros.h"
#include "base/whole_file.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace embedshard::server {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestReadWhole = INT32_MAX;  // As protobuf's messages.

absl::Status Checked(std::error_code error, const char* doing, const std::string& path) {
  return error ? FileError(doing, path, error.value()) : absl::OkStatus();
}

class PosixFileSystem final : public FileSystem {
 public:
  absl::Status MakeFolder(const std::string& path) override {
    std::error_code error;
    fs::create_directories(path, error);
    return Checked(error, "make", path);
  }

  absl::Status SyncFolder(const std::string& path) override {
    const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // Some network file systems cannot sync a folder, and have no need to.
    if (folder && (fsync(folder.get()) == 0 || errno == EINVAL)) return absl::OkStatus();
    return FileError("sync", path);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    std::vector<std::string> names;
    const std::unique_ptr<DIR, int (*)(DIR*)> entries(opendir(folder.c_str()), closedir);
    if (entries == nullptr) return FileError("list", folder);
    for (errno = 0; const dirent* const entry = readdir(entries.get()); errno = 0) {
      const std::string_view name = entry->d_name;
      if (name != "." && name != "..") names.emplace_back(name);
    }
    if (errno != 0) return FileError("list", folder);
    return names;
  }

  absl::Status Write(const std::string& path, std::string_view bytes) override {
    Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (!file) return FileError("write", path);
    while (!bytes.empty()) {
      const ssize_t written = TEMP_FAILURE_RETRY(write(file.get(), bytes.data(), bytes.size()));
      if (written < 0) return FileError("write", path);
      bytes.remove_prefix(written);
    }
    if (fsync(file.get()) != 0 || close(file.Release()) != 0) return FileError("write", path);
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Size(const std::string& path) override {
    std::error_code error;
    const auto size = static_cast<int64_t>(fs::file_size(path, error));
    ES_RETURN_IF_ERROR(Checked(error, "read", path));
    return size;
  }

  absl::StatusOr<std::chrono::seconds> Age(const std::string& path) override {
    struct stat facts{};
    if (stat(path.c_str(), &facts) != 0) return FileError("read", path);
    return std::chrono::seconds(std::time(nullptr) - facts.st_ctime);
  }

  absl::StatusOr<uint64_t> Stamp(const std::string& path) override {
    struct stat facts{};
    if (stat(path.c_str(), &facts) != 0) return FileError("read", path);
    const int64_t values[] = {static_cast<int64_t>(facts.st_ino), facts.st_size,
                              facts.st_ctim.tv_sec, facts.st_ctim.tv_nsec};
    return Checksum({reinterpret_cast<const char*>(values), sizeof(values)});
  }

  absl::Status Read(const std::string& path, absl::FunctionRef<std::span<char>()> next) override {
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!file) return FileError("read", path);
    for (std::span<char> bytes = next(); !bytes.empty();) {
      const ssize_t got = TEMP_FAILURE_RETRY(read(file.get(), bytes.data(), bytes.size()));
      if (got < 0) return FileError("read", path);
      if (got == 0) return absl::DataLossError(path + " has been cut short");
      bytes = got < std::ssize(bytes) ? bytes.subspan(got) : next();
    }
    return absl::OkStatus();
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : FileError("make", to);
  }

  absl::Status Remove(const std::string& path) override {
    std::error_code error;
    fs::remove_all(path, error);
    return Checked(error, "remove", path);
  }

  absl::StatusOr<std::shared_ptr<void>> Lock(const std::string& path) override {
    auto file =
        std::make_shared<Descriptor>(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (!*file) return FileError("write", path);
    // A file system that has no locks is used without.
    if (flock(file->get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return file;
    return absl::UnavailableError("another process has locked " + path);
  }
};

}  // namespace

absl::StatusOr<std::string> FileSystem::ReadAll(const std::string& path) {
  ES_ASSIGN_OR_RETURN(const int64_t size, Size(path));
  if (size > kLargestReadWhole) return absl::DataLossError(path + " is far too large");
  std::string bytes(size, '\0');
  std::span<char> unread = bytes;
  ES_RETURN_IF_ERROR(Read(path, [&] { return std::exchange(unread, {}); }));
  return bytes;
}

absl::StatusOr<uint64_t> FileSystem::ReadSummed(const std::string& path, size_t size,
                                                std::span<char> to, size_t kept) {
  XXH3_state_t sum;
  XXH3_INITSTATE(&sum);
  XXH3_64bits_reset(&sum);
  std::span<char> piece;
  size_t done = 0;
  ES_RETURN_IF_ERROR(Read(path, [&] {
    XXH3_64bits_update(&sum, piece.data(), piece.size());
    done += piece.size();
    return piece = to.subspan(std::min(done, kept), std::min(kPieceBytes, size - done));
  }));
  return XXH3_64bits_digest(&sum);
}

absl::Status FileSystem::Replace(const std::string& folder, const std::string& name,
                                 std::string_view bytes) {
  const std::string unfinished = folder + "/.unfinished";
  ES_RETURN_IF_ERROR(Write(unfinished, bytes));
  ES_RETURN_IF_ERROR(Rename(unfinished, absl::StrCat(folder, "/", name)));
  return SyncFolder(folder);
}

FileSystem& RealFileSystem() {
  static auto* const files = new PosixFileSystem;
  return *files;
}

}  // namespace embedshard::server
