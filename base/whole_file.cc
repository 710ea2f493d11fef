#include "base/whole_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/random_name.h"

namespace embedshard {
namespace {

// Of the file's own name, which leaves room for the suffix within NAME_MAX.
constexpr size_t kLongestStem = 200;

// With its slash, or empty.
std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

std::string LinkTo(const Descriptor& file) { return absl::StrCat("/proc/self/fd/", file.get()); }

}  // namespace

absl::Status FileError(const char* doing, const std::string& path, int error) {
  absl::StatusCode code = absl::StatusCode::kFailedPrecondition;
  if (error == ENOENT) code = absl::StatusCode::kNotFound;
  if (error == ENOSPC || error == EDQUOT || error == EFBIG)
    code = absl::StatusCode::kResourceExhausted;
  return {code, absl::StrCat("cannot ", doing, " ", path, ": ", std::strerror(error))};
}

WholeFile::WholeFile(std::string path)
    : path_(std::move(path)),
      unfinished_(absl::StrFormat("%s.%016x.unfinished",
                                  path_.substr(0, FolderOf(path_).size() + kLongestStem),
                                  NewRandomName())) {}

WholeFile::~WholeFile() {
  if (named_) unlink(unfinished_.c_str());
}

absl::Status WholeFile::Open() {
  // The rename would replace a device or a pipe.
  if (struct stat status{}; stat(path_.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    return absl::InvalidArgumentError(path_ + " is a folder, a pipe or a device; want a file");
  }
  file_ = Descriptor(open((FolderOf(path_) + ".").c_str(), O_RDWR | O_TMPFILE | O_CLOEXEC, 0666));
  return file_ && access(LinkTo(file_).c_str(), F_OK) == 0 ? absl::OkStatus() : OpenNamed();
}

absl::Status WholeFile::OpenNamed() {
  Descriptor file(open(unfinished_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) return FileError("write", path_);
  file_ = std::move(file);
  named_ = true;
  return absl::OkStatus();
}

absl::Status WholeFile::WriteAt(int64_t offset, const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t more = TEMP_FAILURE_RETRY(
        pwrite(file_.get(), static_cast<const char*>(data) + done, bytes - done, offset + done));
    if (more < 0) return FileError("write", path_);
    done += more;
  }
  return absl::OkStatus();
}

absl::Status WholeFile::ReadAt(int64_t offset, void* data, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t more = TEMP_FAILURE_RETRY(
        pread(file_.get(), static_cast<char*>(data) + done, bytes - done, offset + done));
    if (more < 0) return FileError("read", path_);
    if (more == 0) return absl::DataLossError(path_ + " has been cut short while it was written");
    done += more;
  }
  return absl::OkStatus();
}

absl::Status WholeFile::Commit() {
  if (fsync(file_.get()) != 0) return FileError("write", path_);
  // A link cannot replace a file, and a rename can.
  named_ = named_ || linkat(AT_FDCWD, LinkTo(file_).c_str(), AT_FDCWD, unfinished_.c_str(),
                            AT_SYMLINK_FOLLOW) == 0;
  if (!named_ || rename(unfinished_.c_str(), path_.c_str()) != 0) return FileError("write", path_);
  named_ = false;
  return absl::OkStatus();
}

}  // namespace embedshard
