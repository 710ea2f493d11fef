#include "server/store/store.h"

#include <algorithm>
#include <ctime>
#include <ranges>
#include <set>
#include <tuple>
#include <unordered_set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "table/checks.h"
#include "wire/stored/manifest.h"

namespace embedshard::server {
namespace {

constexpr char kUncommitted[] = "/uncommitted";
// Parts that have no manifest, and that this fleet did not write, may be getting one for so long.
constexpr std::chrono::hours kArrival(24);

constexpr size_t kStampsInAListing = 64;

bool IsPartsFolder(std::string_view path) {
  return path.size() == FilesFolder(0).size() && path.starts_with("parts/") &&
         path.find_first_not_of("0123456789abcdef", sizeof("parts")) == path.npos;
}

std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/')); }

template <typename Tables>
auto FindTable(Tables& tables, const std::string& name) {
  return std::ranges::find(tables, name, [](auto& table) { return table.definition().name(); });
}

// Leaves the folders that no checkpoint needs, and none if a manifest is damaged.
void KeepUnneeded(std::span<const Store::Entry> entries, std::vector<std::string>& folders) {
  std::unordered_set<std::string_view> owned(2 * entries.size());
  for (const Store::Entry& entry : entries) {
    if (!entry.summary.ok()) return folders.clear();
    owned.insert((*entry.summary)->own_folder);
  }
  std::erase_if(folders, [&](const std::string& folder) {
    return owned.contains(folder) || std::ranges::any_of(entries, [&](const Store::Entry& entry) {
             return std::ranges::binary_search((*entry.summary)->folders, folder);
           });
  });
}

// True if `next` has only its own new files beside those of `earlier`.
bool BuildsOnlyOn(const v1::Manifest& next, const v1::Manifest& earlier) {
  const Files known = FilesOf(earlier);
  return std::ranges::all_of(FilesOf(next), [&](const auto& file) {
    return known.contains(file.first) || FolderOf(file.first) == FilesFolder(next.id());
  });
}

}  // namespace

Store::Summary::Summary(const v1::Manifest& manifest)
    : info(InfoOf(manifest)), sequence(manifest.sequence()) {
  std::set<std::string> distinct;
  for (const v1::SavedTable& table : manifest.tables()) {
    substance = std::max(substance, table.changed() ? Substance::kTrained : Substance::kUntrained);
    for (const v1::SavedFile& file : table.files()) distinct.insert(FolderOf(file.path()));
  }
  folders.assign(distinct.begin(), distinct.end());
  if (distinct.contains(FilesFolder(manifest.id()))) own_folder = FilesFolder(manifest.id());
}

v1::CheckpointInfo Store::Entry::Info() const {
  v1::CheckpointInfo info = summary.ok() ? (*summary)->info : v1::CheckpointInfo();
  info.set_name(name);
  info.set_damage(std::string(summary.status().message()));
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
  const std::string path = PathOf(name + kManifestSuffix);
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

absl::StatusOr<v1::Manifest> Store::Read(const Entry& entry) const {
  ES_ASSIGN_OR_RETURN(v1::Manifest manifest, Read(entry.name));
  if (manifest.id() == entry.id()) return manifest;
  return absl::FailedPreconditionError(absl::StrCat("checkpoint '", entry.name, "' has changed"));
}

absl::StatusOr<std::shared_ptr<const Store::Summary>> Store::Summarize(const std::string& name,
                                                                       Reading reading) const {
  MutexLock lock(known_mutex_);
  const auto found = known_.find(name);
  const Known known = found != known_.end() && reading != Reading::kAll ? found->second : Known{};
  lock.unlock();
  if (known.summary && reading == Reading::kSomeChanged) return known.summary;
  const absl::StatusOr<uint64_t> stamp =
      files_.Stamp(absl::StrCat(root_, "/", name, kManifestSuffix));
  if (known.summary && stamp.ok() && known.stamp == *stamp) return known.summary;
  Forget(name);
  ES_ASSIGN_OR_RETURN(const v1::Manifest manifest, Read(name));
  auto summary = std::make_shared<const Summary>(manifest);
  lock.lock();
  if (stamp.ok()) known_[name] = {*stamp, summary};
  return summary;
}

void Store::Forget(const std::string& name) const {
  const MutexLock lock(known_mutex_);
  known_.erase(name);
}

Store::Entry Store::Describe(const std::string& name, Reading reading, const Damage& damage) const {
  Entry entry{name, Summarize(name, reading)};
  const auto has_damage = [&](const std::string& folder) {
    const auto next = damage.lower_bound(folder);
    return next != damage.end() && next->first.starts_with(folder);
  };
  if (!entry.summary.ok() || damage.empty() ||
      std::ranges::none_of((*entry.summary)->folders, has_damage)) {
    return entry;
  }
  const absl::StatusOr<v1::Manifest> manifest = Read(name);
  if (!manifest.ok()) return {name, manifest.status()};
  entry.damage = DamageTo(*manifest, damage);
  return entry;
}

absl::StatusOr<std::vector<Store::Entry>> Store::List(Reading reading) const {
  ES_ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(root_));
  ES_ASSIGN_OR_RETURN(const Damage damage, damage_.All());
  std::vector<Entry> found;
  found.reserve(names.size());
  std::vector<std::tuple<int64_t, std::string_view, size_t>> order;  // Far quicker to sort.
  const size_t turns = names.size() / kStampsInAListing + 1;
  size_t turn = listings_++;
  for (const std::string& file : names) {
    if (!absl::EndsWith(file, kManifestSuffix)) continue;
    const bool due = reading == Reading::kSomeChanged && ++turn % turns == 0;
    Entry entry = Describe(std::string(absl::StripSuffix(file, kManifestSuffix)),
                           due ? Reading::kChanged : reading, damage);
    if (absl::IsNotFound(entry.summary.status())) continue;
    order.emplace_back(entry.summary.ok() ? (*entry.summary)->sequence : INT64_MIN,
                       std::string_view(file).substr(0, entry.name.size()), found.size());
    found.push_back(std::move(entry));
  }
  std::ranges::sort(order);
  std::vector<Entry> entries;
  entries.reserve(found.size());
  for (const auto& [sequence, name, place] : order) entries.push_back(std::move(found[place]));
  const MutexLock lock(known_mutex_);
  if (known_.size() > 2 * entries.size()) {  // Many have been deleted.
    std::erase_if(known_, [&](const auto& known) {
      return std::ranges::count(entries, known.first, &Entry::name) == 0;
    });
  }
  return entries;
}

absl::StatusOr<Store::Entry> Store::Find(uint64_t id) const {
  absl::Status none = absl::NotFoundError("no checkpoint has that id");
  if (id == 0) return none;
  MutexLock lock(known_mutex_);
  const auto known = std::ranges::find(
      known_, id, [](const auto& entry) { return entry.second.summary->info.id(); });
  const std::string name = known == known_.end() ? "" : known->first;
  lock.unlock();
  if (!name.empty()) {
    ES_ASSIGN_OR_RETURN(const Damage damage, damage_.All());
    if (Entry entry = Describe(name, Reading::kChanged, damage); entry.id() == id) return entry;
  }
  ES_ASSIGN_OR_RETURN(const std::vector<Entry> entries, List(Reading::kChanged));
  const auto found = std::ranges::find(entries, id, &Entry::id);
  if (found == entries.end()) return none;
  return *found;
}

// Puts the base's rows before those of the tables that hold only their changes.
absl::Status Store::AddBase(const v1::CommitRequest& request, v1::Manifest& manifest) const {
  if (request.increments().empty()) return absl::OkStatus();
  const absl::StatusOr<Entry> entry = Find(request.base());
  const absl::StatusOr<v1::Manifest> base = entry.ok() ? Read(*entry) : entry.status();
  if (!base.ok()) {
    return absl::FailedPreconditionError("the checkpoint that the increment builds on is gone");
  }
  if (!entry->damage.empty()) return absl::DataLossError(entry->damage);
  manifest.set_increments(base->increments() + 1);
  for (const std::string& name :
       std::set(request.increments().begin(), request.increments().end())) {
    const auto table = FindTable(*manifest.mutable_tables(), name);
    const auto earlier = FindTable(base->tables(), name);
    if (table == manifest.mutable_tables()->end()) continue;
    if (earlier == base->tables().end()) {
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

absl::Status Store::BeginSave(uint64_t id) {
  const std::string folder = FilesFolder(id);
  MutexLock lock(mutex_);
  released_.insert(folder);  // Its mark may find no room on the disk.
  lock.unlock();
  ES_RETURN_IF_ERROR(files_.MakeFolder(PathOf(folder)));
  return files_.Write(PathOf(folder + kUncommitted), "");
}

absl::StatusOr<Store::Committed> Store::Commit(const v1::CommitRequest& request) {
  Committed committed{request.manifest()};
  v1::Manifest& manifest = committed.manifest;
  ES_RETURN_IF_ERROR(CheckCheckpointName(manifest.name()));
  Forget(manifest.name());
  ES_ASSIGN_OR_RETURN(const std::vector<Entry> entries, List(Reading::kSomeChanged));
  // What it writes must be read anew, even if a listing has come in between.
  const absl::Cleanup forget = [this, name = manifest.name()] { Forget(name); };
  int64_t sequence = 0;
  for (const Entry& entry : entries) {
    if (!entry.summary.ok()) continue;
    if (entry.id() == manifest.id()) {  // This is a repeat.
      ES_RETURN_IF_ERROR(files_.SyncFolder(root_));
      ES_ASSIGN_OR_RETURN(manifest, Read(entry));
      return committed;
    }
    sequence = std::min((*entry.summary)->sequence, INT64_MAX - 1);
  }
  manifest.set_format_version(kFormatVersion);
  manifest.set_sequence(sequence + 1);
  manifest.set_time(std::time(nullptr));
  manifest.clear_increments();
  ES_RETURN_IF_ERROR(AddBase(request, manifest));
  ES_RETURN_IF_ERROR(CheckManifest(manifest));
  ES_RETURN_IF_ERROR(CheckFilesAreHere(manifest));
  ES_RETURN_IF_ERROR(fence_());

  if (const auto old = std::ranges::find(entries, manifest.name(), &Entry::name);
      old != entries.end()) {
    const absl::StatusOr<v1::Manifest> earlier = Read(old->name);
    if (old->summary.ok() && !absl::IsDataLoss(earlier.status())) {
      ES_RETURN_IF_ERROR(earlier.status());
    }
    if (manifest.tables().empty() && (!earlier.ok() || !earlier->tables().empty())) {
      return absl::AlreadyExistsError(
          absl::StrCat("the fleet has no tables, so the save would lose those of checkpoint '",
                       old->name, "'; restore that, delete it, or use another name"));
    }
    if (earlier.ok() && old->usable() && !BuildsOnlyOn(manifest, *earlier)) {
      committed.set_aside = absl::StrFormat("replaced-%016x", earlier->id());
      ES_RETURN_IF_ERROR(
          files_.Replace(root_, committed.set_aside + kManifestSuffix, EncodeManifest(*earlier)));
    }
    Release(old->name);
  }
  // The mark becomes the manifest. So a copy of the checkpoint has no mark, and a primary that has
  // slept since the fence cannot commit once its successor has swept the folder away.
  const std::string folder = PathOf(FilesFolder(manifest.id()));
  ES_RETURN_IF_ERROR(files_.Write(folder + kUncommitted, EncodeManifest(manifest)));
  ES_RETURN_IF_ERROR(
      files_.Rename(folder + kUncommitted, PathOf(manifest.name() + kManifestSuffix)));
  ES_RETURN_IF_ERROR(files_.SyncFolder(root_));
  ES_RETURN_IF_ERROR(files_.SyncFolder(folder));
  return committed;
}

// From the text, which still names most of them if it is damaged.
void Store::Release(const std::string& name) {
  const std::string text = files_.ReadAll(PathOf(name + kManifestSuffix)).value_or("");
  const MutexLock lock(mutex_);
  for (size_t at = text.find("parts/"); at != text.npos; at = text.find("parts/", at + 1)) {
    released_.insert(text.substr(at, FilesFolder(0).size()));
  }
}

absl::Status Store::Remove(const std::string& name) {
  ES_RETURN_IF_ERROR(fence_());
  Release(name);
  Forget(name);
  return files_.Remove(PathOf(name + kManifestSuffix));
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
  if (!std::ranges::all_of(entries, [](const Entry& entry) { return entry.summary.ok(); })) {
    return absl::OkStatus();
  }
  absl::StatusOr<std::vector<std::string>> names = files_.List(PathOf("parts"));
  if (absl::IsNotFound(names.status())) names.emplace();
  ES_RETURN_IF_ERROR(names.status());
  std::vector<std::string> folders = *std::move(names);
  for (std::string& folder : folders) folder.insert(0, "parts/");
  ES_ASSIGN_OR_RETURN(const Damage damage, damage_.All());
  for (const auto& [path, how] : damage) folders.push_back(FolderOf(path));
  std::erase(folders, FilesFolder(in_use));
  KeepUnneeded(entries, folders);
  if (!folders.empty()) {
    ES_ASSIGN_OR_RETURN(const std::vector<Entry> fresh, List(Reading::kChanged));
    KeepUnneeded(fresh, folders);
    ES_RETURN_IF_ERROR(fence_());
  }

  const MutexLock lock(mutex_);
  for (const std::string& folder : folders) {
    if (!IsPartsFolder(folder)) continue;
    if (!released_.contains(folder) && MayBeArriving(folder).value_or(true)) continue;
    ES_RETURN_IF_ERROR(files_.Remove(PathOf(folder)));
  }
  released_.clear();
  for (const auto& [path, how] : damage) {
    if (std::ranges::count(folders, FolderOf(path)) > 0) ES_RETURN_IF_ERROR(damage_.Forget(path));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::server
