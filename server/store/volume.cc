#include "server/store/volume.h"

#include <sys/vfs.h>

#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "base/log/log.h"
#include "base/random_name.h"
#include "server/store/store.h"

namespace embedshard::server {
namespace {

absl::Status TryRename(FileSystem& files, const std::string& directory) {
  const std::string folder = absl::StrFormat("%s/shards/trial-%016x", directory, NewRandomName());
  const absl::Cleanup remove = [&] { files.Remove(folder).IgnoreError(); };
  if (!files.MakeFolder(folder).ok() || !files.Write(folder + "/old", "").ok() ||
      !files.Write(folder + "/new", "").ok()) {
    return absl::OkStatus();
  }
  const absl::Status renamed = files.Rename(folder + "/new", folder + "/old");
  return absl::IsResourceExhausted(renamed) ? absl::OkStatus() : renamed;
}

bool IsFuse(const std::string& directory) {
  constexpr int kFuse = 0x65735546;  // FUSE_SUPER_MAGIC, which headers have from Linux 5.17 on.
  struct statfs facts{};
  return statfs(directory.c_str(), &facts) == 0 && facts.f_type == kFuse;
}

}  // namespace

absl::Status CheckVolume(FileSystem& files, const std::string& directory) {
  const absl::Status renamed = TryRename(files, directory);
  if (renamed.ok()) {
    // Some copy the file and delete the original, which no trial can tell from a rename.
    if (IsFuse(directory)) {
      Log(Level::kWarning,
          directory +
              " is mounted by FUSE. Unless its renames are atomic, which a bucket's seldom are, a "
              "crash during a save may damage a checkpoint");
    }
    return absl::OkStatus();
  }
  absl::Status unfit = absl::FailedPreconditionError(
      absl::StrFormat("%s cannot rename a file, so every save would fail (%s); if it is a bucket, "
                      "use a disk or NFS for --checkpoint_dir, and copy checkpoints to the bucket",
                      directory, renamed.message()));
  if (Store(directory, files).List().value_or(std::vector<Store::Entry>()).empty()) return unfit;
  Log(Level::kError, "", unfit);
  return absl::OkStatus();
}

}  // namespace embedshard::server
