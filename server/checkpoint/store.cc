#include "server/checkpoint/store.h"

#include <algorithm>
#include <ctime>
#include <ranges>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "server/checkpoint/manifest.h"
#include "table/checks.h"

namespace embedshard::server {
namespace {

constexpr char kSuffix[] = ".manifest.json";

constexpr char kUncommitted[] = "/uncommitted";
// Parts that have no manifest, and that this fleet did not write, may be getting one for so long.
constexpr std::chrono::hours kArrival(24);

bool IsPartsFolder(std::string_view path) {
  return path.size() == FilesFolder(0).size() && path.starts_with("parts/") &&
         path.find_first_not_of("0123456789abcdef", sizeof("parts")) == path.npos;
}

std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/')); }

template <typename Tables>
auto FindTable(Tables& tables, const std::string& name) {
  return std::ranges::find(tables, name, [](auto& table) { return table.definition().name(); });
}

// Puts the base's rows before those of the tables that hold only their changes.
absl::Status AddBase(const v1::CommitRequest& request, const std::vector<Store::Entry>& entries,
                     v1::Manifest& manifest) {
  if (request.increments().empty()) return absl::OkStatus();
  const auto base = std::ranges::find_if(entries, [&](const Store::Entry& entry) {
    return entry.manifest.ok() && entry.manifest->id() == request.base();
  });
  if (base == entries.end()) {
    return absl::FailedPreconditionError("the checkpoint that the increment builds on is gone");
  }
  if (!base->damage.empty()) return absl::DataLossError(base->damage);
  manifest.set_increments(base->manifest->increments() + 1);
  for (const std::string& name :
       std::set(request.increments().begin(), request.increments().end())) {
    const auto table = FindTable(*manifest.mutable_tables(), name);
    const auto earlier = FindTable(base->manifest->tables(), name);
    if (table == manifest.mutable_tables()->end()) continue;
    if (earlier == base->manifest->tables().end()) {
      return InTable(name, absl::FailedPreconditionError("the increment's base lacks it"));
    }
    google::protobuf::RepeatedPtrField<v1::SavedFile> files;
    for (const v1::SavedFile& file : earlier->files()) {
      if (file.kind() == v1::SavedFile::ROWS) *files.Add() = file;
    }
    files.MergeFrom(table->files());
    table->mutable_files()->Swap(&files);
  }
  return absl::OkStatus();
}

// True if `next` has only its own new files beside those of `earlier`.
bool BuildsOnlyOn(const v1::Manifest& next, const v1::Manifest& earlier) {
  const Files known = FilesOf(earlier);
  return std::ranges::all_of(FilesOf(next), [&](const auto& file) {
    return known.contains(file.first) || FolderOf(file.first) == FilesFolder(next.id());
  });
}

}  // namespace

v1::CheckpointInfo Store::Entry::Info() const {
  v1::CheckpointInfo info = manifest.ok() ? InfoOf(*manifest) : v1::CheckpointInfo();
  info.set_name(name);
  info.set_damage(std::string(manifest.status().message()));
  info.set_file_damage(damage);
  return info;
}

const Store::Entry* LatestUsable(std::span<const Store::Entry> entries) {
  const auto newest_first = std::views::reverse(entries);
  const auto found = std::ranges::find_if(newest_first, &Store::Entry::usable);
  return found == newest_first.end() ? nullptr : &*found;
}

absl::Status Store::SyncUpFrom(std::string folder) const {
  for (; !folder.empty(); folder.resize(folder.rfind('/') + 1 == 0 ? 0 : folder.rfind('/'))) {
    ES_RETURN_IF_ERROR(files_.SyncFolder(PathOf(folder)));
  }
  return files_.SyncFolder(root_);
}

absl::StatusOr<v1::Manifest> Store::Read(const std::string& name) const {
  ES_RETURN_IF_ERROR(CheckCheckpointName(name));
  const std::string path = PathOf(name + kSuffix);
  const absl::StatusOr<std::string> text = files_.ReadAll(path);
  if (absl::IsNotFound(text.status())) {
    return absl::NotFoundError(absl::StrCat("no checkpoint is named '", name, "' in ", root_));
  }
  ES_RETURN_IF_ERROR(text.status());
  absl::StatusOr<v1::Manifest> manifest = DecodeManifest(*text);
  if (!manifest.ok()) {
    return absl::Status(manifest.status().code(),
                        absl::StrCat(path, ": ", manifest.status().message()));
  }
  manifest->set_name(name);  // The file may have been renamed.
  return manifest;
}

absl::StatusOr<std::vector<Store::Entry>> Store::List() const {
  ES_ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(root_));
  ES_ASSIGN_OR_RETURN(const Damage damage, damage_.All());
  std::vector<Entry> entries;
  for (const std::string& file : names) {
    if (!absl::EndsWith(file, kSuffix)) continue;
    const std::string name(absl::StripSuffix(file, kSuffix));
    Entry entry{name, Read(name)};
    if (absl::IsNotFound(entry.manifest.status())) continue;
    if (entry.manifest.ok()) entry.damage = DamageTo(*entry.manifest, damage);
    entries.push_back(std::move(entry));
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    return std::pair(entry.manifest.ok() ? entry.manifest->sequence() : INT64_MIN, entry.name);
  });
  return entries;
}

absl::Status Store::CheckFilesAreHere(const v1::Manifest& manifest) const {
  for (const auto& [path, file] : FilesOf(manifest)) {
    if (absl::StartsWith(path, "parts/") && FolderOf(path) != FilesFolder(manifest.id())) {
      ES_RETURN_IF_ERROR(damage_.CheckSize(*file));
    } else if (!absl::StartsWith(path, "parts/") ||
               files_.Size(PathOf(path)).value_or(-1) != file->bytes()) {
      return absl::DataLossError(absl::StrCat(
          PathOf(path), " is missing or cut short; do all shards share one directory?"));
    }
  }
  return absl::OkStatus();
}

absl::Status Store::BeginSave(uint64_t id) const {
  const std::string folder = FilesFolder(id);
  ES_RETURN_IF_ERROR(files_.MakeFolder(PathOf(folder)));
  return files_.Write(PathOf(folder + kUncommitted), "");
}

absl::StatusOr<Store::Committed> Store::Commit(const v1::CommitRequest& request) {
  Committed committed{request.manifest()};
  v1::Manifest& manifest = committed.manifest;
  ES_RETURN_IF_ERROR(CheckCheckpointName(manifest.name()));
  ES_ASSIGN_OR_RETURN(const std::vector<Entry> entries, List());
  int64_t sequence = 0;
  for (const Entry& entry : entries) {
    if (!entry.manifest.ok()) continue;
    if (entry.manifest->id() == manifest.id()) {  // This is a repeat.
      ES_RETURN_IF_ERROR(files_.SyncFolder(root_));
      return Committed{*entry.manifest};
    }
    sequence = std::min(entry.manifest->sequence(), INT64_MAX - 1);
  }
  manifest.set_format_version(kFormatVersion);
  manifest.set_sequence(sequence + 1);
  manifest.set_time(std::time(nullptr));
  manifest.clear_increments();
  ES_RETURN_IF_ERROR(AddBase(request, entries, manifest));
  ES_RETURN_IF_ERROR(CheckManifest(manifest));
  ES_RETURN_IF_ERROR(CheckFilesAreHere(manifest));

  if (const auto old = std::ranges::find(entries, manifest.name(), &Entry::name);
      old != entries.end()) {
    if (manifest.tables().empty() && (!old->manifest.ok() || !old->manifest->tables().empty())) {
      return absl::AlreadyExistsError(
          absl::StrCat("the fleet has no tables, so the save would lose those of checkpoint '",
                       old->name, "'; restore that, delete it, or use another name"));
    }
    if (old->usable() && !BuildsOnlyOn(manifest, *old->manifest)) {
      committed.set_aside = absl::StrFormat("replaced-%016x", old->manifest->id());
      ES_RETURN_IF_ERROR(
          files_.Replace(root_, committed.set_aside + kSuffix, EncodeManifest(*old->manifest)));
    }
    Release(old->name);
  }
  // A copy of the checkpoint must not have the mark.
  ES_RETURN_IF_ERROR(files_.Remove(PathOf(FilesFolder(manifest.id()) + kUncommitted)));
  ES_RETURN_IF_ERROR(files_.Replace(root_, manifest.name() + kSuffix, EncodeManifest(manifest)));
  return committed;
}

// From the text, which still names most of them if it is damaged.
void Store::Release(const std::string& name) {
  const std::string text = files_.ReadAll(PathOf(name + kSuffix)).value_or("");
  const MutexLock lock(mutex_);
  for (size_t at = text.find("parts/"); at != text.npos; at = text.find("parts/", at + 1)) {
    released_.insert(text.substr(at, FilesFolder(0).size()));
  }
}

absl::Status Store::Remove(const std::string& name) {
  Release(name);
  return files_.Remove(PathOf(name + kSuffix));
}

absl::StatusOr<bool> Store::MayBeArriving(const std::string& folder) const {
  ES_ASSIGN_OR_RETURN(std::vector<std::string> names, files_.List(PathOf(folder)));
  if (files_.Size(PathOf(folder + kUncommitted)).ok()) return false;
  names.emplace_back();  // The folder itself.
  return std::ranges::any_of(names, [&](const std::string& name) {
    const auto age = files_.Age(PathOf(name.empty() ? folder : folder + "/" + name));
    return !age.ok() || *age < kArrival;
  });
}

absl::Status Store::Sweep(std::span<const Entry> entries, uint64_t in_use) {
  // Otherwise a crash could bring back a manifest whose files are gone.
  ES_RETURN_IF_ERROR(files_.SyncFolder(root_));
  std::set<std::string> needed = {FilesFolder(in_use)};
  for (const Entry& entry : entries) {
    if (!entry.manifest.ok()) return absl::OkStatus();
    for (const auto& [path, file] : FilesOf(*entry.manifest)) needed.insert(FolderOf(path));
  }
  absl::StatusOr<std::vector<std::string>> names = files_.List(PathOf("parts"));
  if (absl::IsNotFound(names.status())) names.emplace();
  ES_RETURN_IF_ERROR(names.status());
  const MutexLock lock(mutex_);
  for (const std::string& name : *names) {
    const std::string folder = "parts/" + name;
    if (!IsPartsFolder(folder) || needed.contains(folder)) continue;
    if (!released_.contains(folder) && MayBeArriving(folder).value_or(true)) continue;
    ES_RETURN_IF_ERROR(files_.Remove(PathOf(folder)));
  }
  released_ = {FilesFolder(in_use)};  // Its mark may find no room on the disk.
  ES_ASSIGN_OR_RETURN(const Damage damage, damage_.All());
  for (const auto& [path, how] : damage) {
    if (!needed.contains(FolderOf(path))) ES_RETURN_IF_ERROR(damage_.Forget(path));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::server
