#include "client/files/opened_checkpoint.h"

#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "client/carriers/interruption.h"
#include "table/checks.h"
#include "wire/checkpoint_name.h"
#include "wire/stored/checksum.h"
#include "wire/stored/data_file.h"
#include "wire/stored/manifest.h"
#include "wire/table_codec.h"

namespace embedshard::client {
namespace {

constexpr int64_t kLargestManifestBytes = int64_t{1} << 30;
constexpr int kMostListed = 20;

// DATA_LOSS if it has more than `most` bytes.
absl::Status ReadFile(const std::string& path, int64_t most, std::vector<char>& to) {
  std::error_code error;
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path, error));
  errno = error.value();
  if (error) return FileError("read", path);
  if (bytes > most) return absl::DataLossError(path + " is damaged: it is too long");
  to.resize(bytes);
  return std::ifstream(path, std::ios::binary).read(to.data(), bytes) ? absl::OkStatus()
                                                                      : FileError("read", path);
}

absl::StatusOr<DataFile> ReadData(const std::string& path, const TableDefinition& table,
                                  const v1::SavedFile& listed, std::vector<char>& room) {
  const absl::Status read = ReadFile(path, listed.bytes(), room);
  if (absl::IsNotFound(read))
    return absl::DataLossError(path + " is missing; has the checkpoint been deleted?");
  ES_RETURN_IF_ERROR(read);
  if (Checksum({room.data(), room.size()}) != listed.checksum()) {
    return absl::DataLossError(path + " is damaged: it does not match its checksum");
  }
  absl::StatusOr<DataFile> data = DataFile::Parse(table, listed, room);
  if (data.ok()) return data;
  return absl::DataLossError(absl::StrCat(path, " is damaged: ", data.status().message()));
}

}  // namespace

absl::StatusOr<OpenedCheckpoint> OpenedCheckpoint::Open(const std::string& directory,
                                                        const std::string& name,
                                                        const std::string& space) {
  ES_RETURN_IF_ERROR(CheckCheckpointName(name));
  ES_RETURN_IF_ERROR(CheckNamespace(space));
  const std::string folder =
      FolderOfNamespace(std::filesystem::absolute(directory.empty() ? "." : directory), space);
  const std::string path = absl::StrCat(folder, "/", name, kManifestSuffix);
  std::vector<char> text;
  const absl::Status read = ReadFile(path, kLargestManifestBytes, text);
  if (absl::IsNotFound(read)) {
    return absl::NotFoundError(
        absl::StrCat("no checkpoint is named '", name, "' in ", folder,
                     space.empty() ? "; if a namespace has saved it, name that too" : ""));
  }
  ES_RETURN_IF_ERROR(read);
  absl::StatusOr<v1::Manifest> manifest = DecodeManifest({text.data(), text.size()});
  if (!manifest.ok())
    return absl::Status(manifest.status().code(),
                        absl::StrCat(path, ": ", manifest.status().message()));
  manifest->set_name(name);
  return OpenedCheckpoint{folder, *std::move(manifest)};
}

absl::StatusOr<const v1::SavedTable*> OpenedCheckpoint::Find(const std::string& table) const {
  std::string names;
  int listed = 0;
  for (const v1::SavedTable& saved : manifest.tables()) {
    if (saved.definition().name() == table) return &saved;
    if (++listed <= kMostListed)
      absl::StrAppend(&names, listed == 1 ? ", but has '" : ", '", saved.definition().name(), "'");
  }
  return InTable(table, absl::NotFoundError(absl::StrCat("checkpoint '", manifest.name(),
                                                         "' does not have it", names)));
}

absl::Status OpenedCheckpoint::Fill(const std::string& table, ExportFile& file,
                                    const ExportOptions& options) const {
  ES_ASSIGN_OR_RETURN(const v1::SavedTable* const saved, Find(table));
  ES_ASSIGN_OR_RETURN(const TableDefinition definition, wire::Decode(saved->definition()));
  int64_t keys = 0;
  int64_t total = 0;
  for (const v1::SavedFile& listed : saved->files()) {
    if (listed.kind() == v1::SavedFile::KEYS) keys += listed.rows();
    if (listed.kind() != v1::SavedFile::CANDIDATES) total += listed.bytes();
  }
  ES_RETURN_IF_ERROR(file.Begin(definition, saved->step(), keys));

  std::vector<char> room;
  int64_t done = 0;
  for (const v1::SavedFile::Kind kind : {v1::SavedFile::KEYS, v1::SavedFile::ROWS}) {
    if (kind == v1::SavedFile::ROWS) ES_RETURN_IF_ERROR(file.SortIds());
    for (const v1::SavedFile& listed : saved->files()) {
      if (listed.kind() != kind) continue;
      if (options.interrupted && options.interrupted()) return Interrupted();
      ES_ASSIGN_OR_RETURN(const DataFile data,
                          ReadData(folder + "/" + listed.path(), definition, listed, room));
      ES_RETURN_IF_ERROR(kind == v1::SavedFile::KEYS
                             ? file.AddIds(data.ids)
                             : file.AddRows(data.ids, data.fields[0].values));
      done += listed.bytes();
      if (options.progress) options.progress(done, total);
    }
  }
  return file.CheckComplete();
}

}  // namespace embedshard::client
