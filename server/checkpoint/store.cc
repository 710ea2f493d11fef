#include "server/checkpoint/store.h"

#include <algorithm>
#include <ctime>
#include <ranges>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/status_macros.h"
#include "proto/table_checks.h"
#include "server/checkpoint/manifest.h"
#include "server/log.h"

namespace embedshard::server {
namespace {

constexpr char kSuffix[] = ".manifest.json";

// "step-900" and "step-1000" are of the series "step", as "auto-20260101-120000" is of "auto".
std::string SeriesOf(const std::string& name) {
  return name.substr(0, name.find_last_not_of("0123456789._-") + 1);
}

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

}  // namespace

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
  std::vector<Entry> entries;
  for (const std::string& file : names) {
    if (!absl::EndsWith(file, kSuffix)) continue;
    const std::string name(absl::StripSuffix(file, kSuffix));
    entries.push_back({name, Read(name)});
    if (absl::IsNotFound(entries.back().manifest.status())) entries.pop_back();
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    return std::pair(entry.manifest.ok() ? entry.manifest->sequence() : INT64_MIN, entry.name);
  });
  return entries;
}

absl::Status Store::CheckFilesAreHere(const v1::Manifest& manifest) const {
  for (const v1::SavedTable& table : manifest.tables()) {
    for (const v1::SavedFile& file : table.files()) {
      if (absl::StartsWith(file.path(), "parts/") &&
          files_.Size(PathOf(file.path())).value_or(-1) == file.bytes()) {
        continue;
      }
      return absl::DataLossError(absl::StrCat(
          PathOf(file.path()), " is missing or cut short; do all shards share one directory?"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Manifest> Store::Commit(const v1::CommitRequest& request) const {
  v1::Manifest manifest = request.manifest();
  ES_RETURN_IF_ERROR(CheckCheckpointName(manifest.name()));
  ES_ASSIGN_OR_RETURN(const std::vector<Entry> entries, List());
  int64_t sequence = 0;
  for (const Entry& entry : entries) {
    if (!entry.manifest.ok()) continue;
    if (entry.manifest->id() == manifest.id()) {  // This is a repeat.
      ES_RETURN_IF_ERROR(files_.SyncFolder(root_));
      return entry.manifest;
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
  ES_RETURN_IF_ERROR(files_.Replace(root_, manifest.name() + kSuffix, EncodeManifest(manifest)));

  // The checkpoint exists, whatever becomes of the older ones.
  if (const absl::Status pruned = Prune(manifest, request.keep()); !pruned.ok()) {
    Log(Level::kWarning, "could not delete old checkpoints", pruned);
  }
  return manifest;
}

absl::Status Store::Prune(const v1::Manifest& latest, int keep) const {
  if (keep <= 0) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const std::vector<Entry> entries, List());
  for (const Entry& entry : std::views::reverse(entries)) {
    if (!entry.manifest.ok() || SeriesOf(entry.name) != SeriesOf(latest.name())) continue;
    if (keep-- <= 0) ES_RETURN_IF_ERROR(files_.Remove(PathOf(entry.name + kSuffix)));
  }
  return absl::OkStatus();
}

absl::Status Store::Delete(const std::string& name) const {
  absl::Status found = Read(name).status();
  if (absl::IsNotFound(found) || absl::IsInvalidArgument(found)) return found;
  ES_RETURN_IF_ERROR(files_.Remove(PathOf(name + kSuffix)));
  return Sweep();
}

absl::Status Store::Sweep(uint64_t in_use) const {
  // Otherwise a crash could bring back a manifest whose files are gone.
  ES_RETURN_IF_ERROR(files_.SyncFolder(root_));
  ES_ASSIGN_OR_RETURN(const std::vector<Entry> entries, List());
  std::set<std::string> needed = {PartsFolder(in_use)};
  for (const Entry& entry : entries) {
    if (!entry.manifest.ok()) return absl::OkStatus();
    for (const v1::SavedTable& table : entry.manifest->tables()) {
      for (const v1::SavedFile& file : table.files()) {
        needed.insert(file.path().substr(0, file.path().rfind('/')));
      }
    }
  }
  const absl::StatusOr<std::vector<std::string>> folders = files_.List(PathOf("parts"));
  if (absl::IsNotFound(folders.status())) return absl::OkStatus();
  ES_RETURN_IF_ERROR(folders.status());
  for (const std::string& name : *folders) {
    const std::string folder = "parts/" + name;
    const bool ours = name.size() == 16 && name.find_first_not_of("0123456789abcdef") == name.npos;
    if (ours && !needed.contains(folder)) ES_RETURN_IF_ERROR(files_.Remove(PathOf(folder)));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::server
