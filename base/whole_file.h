#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "base/descriptor.h"

namespace embedshard {

// "cannot DOING PATH", with an errno as the reason and the code.
absl::Status FileError(const char* doing, const std::string& path, int error = errno);

// Writes a file that appears whole, in place of any other at its path, or not at all.
//
// Until Commit it has no name, so nothing is left however the process ends. On a file system that
// cannot do that, such as NFS, it is PATH.*.unfinished, which the destructor removes.
class WholeFile {
 public:
  explicit WholeFile(std::string path);
  ~WholeFile();

  absl::Status Open();
  // What Open falls back on.
  absl::Status OpenNamed();

  absl::Status WriteAt(int64_t offset, const void* data, size_t bytes);
  absl::Status ReadAt(int64_t offset, void* data, size_t bytes) const;
  int descriptor() const { return file_.get(); }
  absl::Status Commit();

 private:
  const std::string path_;
  const std::string unfinished_;
  Descriptor file_;
  bool named_ = false;
};

}  // namespace embedshard
