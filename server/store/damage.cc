#include "server/store/damage.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/log/log.h"
#include "base/status_macros.h"

namespace embedshard::server {
namespace {

constexpr char kFolder[] = "/damaged";

}  // namespace

std::string DamageTo(const v1::Manifest& manifest, const Damage& damage) {
  for (const v1::SavedTable& table : manifest.tables()) {
    for (const v1::SavedFile& file : table.files()) {
      if (const auto found = damage.find(file.path()); found != damage.end()) return found->second;
    }
  }
  return "";
}

// The name alone says which file, because a full disk may have no room for contents.
std::string DamageRecord::EntryFor(const std::string& path) const {
  return absl::StrCat(root_, kFolder, "/", absl::StrReplaceAll(path, {{"/", "+"}}));
}

absl::StatusOr<Damage> DamageRecord::All() const {
  const absl::StatusOr<std::vector<std::string>> names = files_.List(root_ + kFolder);
  if (absl::IsNotFound(names.status())) return Damage();
  ES_RETURN_IF_ERROR(names.status());
  Damage damage;
  for (const std::string& name : *names) {
    const std::string path = absl::StrReplaceAll(name, {{"+", "/"}});
    const std::string how = files_.ReadAll(EntryFor(path)).value_or("");
    damage[path] = how.empty() ? absl::StrCat(root_, "/", path, " is damaged") : how;
  }
  return damage;
}

absl::Status DamageRecord::Note(const v1::SavedFile& file, const absl::Status& failure) const {
  if (!absl::StartsWith(file.path(), "parts/")) return failure;  // It is of a shard's own state.
  Log(Level::kError, "found damage to a checkpoint", failure);
  absl::Status noted = files_.MakeFolder(root_ + kFolder);
  if (noted.ok()) noted = files_.Write(EntryFor(file.path()), std::string(failure.message()));
  if (noted.ok()) noted = files_.SyncFolder(root_ + kFolder);
  if (noted.ok()) noted = files_.SyncFolder(root_);
  if (!noted.ok()) Log(Level::kWarning, "could not record that", noted);
  return failure;
}

absl::Status DamageRecord::Forget(const std::string& path) const {
  return files_.Remove(EntryFor(path));
}

absl::Status DamageRecord::CheckSize(const v1::SavedFile& file) const {
  const std::string path = PathOf(file);
  const absl::StatusOr<int64_t> size = files_.Size(path);
  if (absl::IsNotFound(size.status())) return Note(file, absl::DataLossError(path + " is missing"));
  if (!size.ok()) return Note(file, size.status());
  if (*size == file.bytes()) return absl::OkStatus();
  return Note(file, absl::DataLossError(
                        absl::StrCat(path, " is damaged: ", *size, " bytes, want ", file.bytes())));
}

absl::Status DamageRecord::ReadChecked(const v1::SavedFile& file, std::span<char> to,
                                       size_t kept) const {
  ES_RETURN_IF_ERROR(CheckSize(file));
  const std::string path = PathOf(file);
  const absl::StatusOr<uint64_t> sum = files_.ReadSummed(path, file.bytes(), to, kept);
  if (!sum.ok()) return Note(file, sum.status());
  if (*sum != file.checksum()) {
    return Note(file, absl::DataLossError(path + " is damaged: it does not match its checksum"));
  }
  Forget(file.path()).IgnoreError();  // It may have been repaired. The disk may be read-only.
  return absl::OkStatus();
}

}  // namespace embedshard::server
