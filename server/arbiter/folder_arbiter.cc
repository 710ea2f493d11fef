// Version N of the record is the file named N. link(2) gives that name to only one file. No version
// is ever deleted: a process that has slept could then link it again, and believe that it had won.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/descriptor.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "base/whole_file.h"
#include "server/arbiter/arbiter.h"
#include "server/arbiter/record_text.h"

namespace embedshard::server {
namespace {

// Files are written ahead and later overwritten in place, so that a full volume does not stop the
// next so many changes.
constexpr size_t kSpares = 32;
constexpr size_t kFileBytes = 512;

absl::Status Write(const std::string& path, int flags, std::string text) {
  text.resize(kFileBytes - 1, ' ');
  text += '\n';
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC | flags, 0666));
  if (file && write(file.get(), text.data(), text.size()) == std::ssize(text) &&
      fdatasync(file.get()) == 0) {
    return absl::OkStatus();
  }
  return FileError("write", path);
}

class FolderArbiter final : public Arbiter {
 public:
  FolderArbiter(std::string folder, int replica)
      : folder_(std::move(folder)), own_(absl::StrCat("spare-", replica, "-")) {}
  ~FolderArbiter() override {
    for (const std::string& spare : spares_) unlink(spare.c_str());
  }

  absl::Status Open() {
    std::error_code error;
    std::filesystem::create_directories(folder_, error);
    // An earlier process's may already have a number, so none is written again.
    for (std::filesystem::directory_iterator file(folder_, error), end; !error && file != end;
         file.increment(error)) {
      if (absl::StartsWith(file->path().filename().string(), own_)) unlink(file->path().c_str());
    }
    if (error)
      return absl::UnavailableError(absl::StrCat("cannot use ", folder_, ": ", error.message()));
    while (spares_.size() < kSpares && AddSpare().ok()) continue;
    return absl::OkStatus();
  }

  absl::StatusOr<v1::ReplicaRecord> Read() override {
    // The numbers have no gaps, so strides that double and then halve find the last.
    int64_t version = known_;
    for (int64_t stride = 1; stride > 0;) {
      ES_ASSIGN_OR_RETURN(const bool there, Has(version + stride));
      if (there) version += stride;
      stride = there ? stride * 2 : stride / 2;
    }
    return version == 0 ? v1::ReplicaRecord() : ReadVersion(version);
  }

  absl::StatusOr<v1::ReplicaRecord> Swap(const v1::ReplicaRecord& next) override {
    if (next.version() > 1) ES_RETURN_IF_ERROR(ReadVersion(next.version() - 1).status());
    if (spares_.empty()) ES_RETURN_IF_ERROR(AddSpare());
    const std::string spare = TakeSpare();
    absl::Status linked = Write(spare, 0, TextOf(next));
    while (linked.ok() && link(spare.c_str(), PathOf(next.version()).c_str()) != 0) {
      if ((errno != ENOSPC && errno != EDQUOT) || spares_.empty()) {
        linked = FileError("link", PathOf(next.version()));
      } else {
        unlink(TakeSpare().c_str());  // The folder itself wants room.
      }
    }
    unlink(spare.c_str());
    // Only the file says who has won: NFS can tell the winner that the name exists.
    absl::StatusOr<v1::ReplicaRecord> winner = ReadVersion(next.version());
    if (!winner.ok()) ES_RETURN_IF_ERROR(linked);
    for (int i = 0; i < 2 && spares_.size() < kSpares; ++i) AddSpare().IgnoreError();
    return winner;
  }

 private:
  std::string PathOf(int64_t version) const { return absl::StrCat(folder_, "/", version); }

  absl::StatusOr<bool> Has(int64_t version) const {
    const Descriptor file(open(PathOf(version).c_str(), O_RDONLY | O_CLOEXEC));
    if (file || errno == ENOENT) return static_cast<bool>(file);
    return FileError("open", PathOf(version));
  }

  absl::StatusOr<v1::ReplicaRecord> ReadVersion(int64_t version) {
    const std::string path = PathOf(version);
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    std::string text(kFileBytes, ' ');
    if (!file || read(file.get(), text.data(), text.size()) < 0) return FileError("read", path);
    // Nobody may act on a version that a crash could take back.
    if (version > known_) {
      const Descriptor folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
      if (!folder || fsync(folder.get()) != 0) return FileError("sync", folder_);
      known_ = version;
    }
    return ParseRecord(text, path);
  }

  absl::Status AddSpare() {
    std::string path = absl::StrFormat("%s/%s%016x", folder_, own_, NewRandomName());
    const absl::Status written = Write(path, O_CREAT | O_EXCL, "");
    if (!written.ok()) unlink(path.c_str());
    if (written.ok()) spares_.push_back(std::move(path));
    return written;
  }

  std::string TakeSpare() {
    std::string spare = std::move(spares_.back());
    spares_.pop_back();
    return spare;
  }

  const std::string folder_;
  const std::string own_;  // What the names of this copy's spares start with.
  std::vector<std::string> spares_;
  int64_t known_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Arbiter>> OpenFolderArbiter(const std::string& folder, int replica) {
  auto arbiter = std::make_unique<FolderArbiter>(folder, replica);
  ES_RETURN_IF_ERROR(arbiter->Open());
  return arbiter;
}

}  // namespace embedshard::server
