#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "wire/stored/checksum.h"

namespace embedshard::server {

// What checkpoints need of a file system, so that a test can crash one. A change to a folder's
// entries may be lost in a crash until the folder is synced. Any thread may call it. An error names
// its path, and is NOT_FOUND if that does not exist.
class FileSystem {
 public:
  static constexpr size_t kPieceBytes = size_t{256} << 10;  // Stays in a core's cache.

  virtual ~FileSystem() = default;

  // With its parents. It may exist.
  virtual absl::Status MakeFolder(const std::string& path) = 0;
  virtual absl::Status SyncFolder(const std::string& path) = 0;
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& folder) = 0;

  // Makes or replaces a file, and syncs its contents.
  virtual absl::Status Write(const std::string& path, std::string_view bytes) = 0;
  virtual absl::StatusOr<int64_t> Size(const std::string& path) = 0;
  // Since a file or a folder was last written or put in place, whatever time a copy has given it.
  virtual absl::StatusOr<std::chrono::seconds> Age(const std::string& path) = 0;
  // A number that is another once the file has been written or replaced.
  virtual absl::StatusOr<uint64_t> Stamp(const std::string& path) = 0;
  // From the start of a file, fills each span that `next` gives, until it gives an empty one.
  virtual absl::Status Read(const std::string& path, absl::FunctionRef<std::span<char>()> next) = 0;
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  // A file, or a folder with all that is in it. It need not exist.
  virtual absl::Status Remove(const std::string& path) = 0;

  // Held until the result is dropped or the process ends. UNAVAILABLE if another holds it.
  virtual absl::StatusOr<std::shared_ptr<void>> Lock(const std::string& path) = 0;

  absl::StatusOr<std::string> ReadAll(const std::string& path);
  // Reads `size` bytes, and returns their Checksum. Only the first `kept` are sure to stay in `to`:
  // the others may pass through the cache alone, which is quicker. `to` has room for all, or for
  // kPieceBytes more than are kept.
  absl::StatusOr<uint64_t> ReadSummed(const std::string& path, size_t size, std::span<char> to,
                                      size_t kept);
  // After a crash the file is as it was, or has all of `bytes`. On return, that is durable.
  absl::Status Replace(const std::string& folder, const std::string& name, std::string_view bytes);
};

FileSystem& RealFileSystem();

}  // namespace embedshard::server
