#include "wire/stored/manifest.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "table/checks.h"
#include "wire/stored/checksum.h"
#include "wire/table_codec.h"

namespace embedshard {
namespace {

namespace util = google::protobuf::util;

std::string Wrapped(std::string_view json) {
  return absl::StrFormat("{\"checksum\": \"%016x\", \"manifest\":\n%s}\n", Checksum(json),
                         std::string(json));
}

bool IsGood(const v1::SavedFile& file, bool keyed) {
  const std::vector<absl::string_view> steps = absl::StrSplit(file.path(), '/');
  return steps.size() >= 2 && std::ranges::all_of(steps, IsPlainName) && file.bytes() > 0 &&
         file.bytes() <= kLargestFileBytes && file.rows() > 0 && file.rows() <= file.bytes() &&
         file.part() >= 0 && file.part() < file.parts() && file.parts() <= kMostPartitions &&
         v1::SavedFile::Kind_IsValid(file.kind()) && (keyed || file.kind() == v1::SavedFile::ROWS);
}

}  // namespace

absl::Status CheckManifest(const v1::Manifest& manifest) {
  if (manifest.format_version() != kFormatVersion) {
    return absl::FailedPreconditionError(
        absl::StrFormat("its format is version %d, and this release reads version %d",
                        manifest.format_version(), kFormatVersion));
  }
  std::set<std::pair<std::string, std::string>> names;
  for (const v1::SavedTable& table : manifest.tables()) {
    ES_ASSIGN_OR_RETURN(const TableDefinition definition, wire::Decode(table.definition()));
    const auto good = [&](const auto& file) { return IsGood(file, definition.keys.has_value()); };
    if (!names.emplace(table.space(), definition.name).second ||
        !CheckNamespace(table.space()).ok() || table.instance() == 0 || table.step() < 0 ||
        table.step() > INT64_MAX / 2 || !std::ranges::all_of(table.files(), good) ||
        (!table.layout().owners().empty() &&
         !wire::Decode(table.layout(), definition, manifest.shard_count()).ok())) {
      return InTable(definition.name, absl::InvalidArgumentError("its entry is not well formed"));
    }
  }
  return absl::OkStatus();
}

std::string EncodeManifest(const v1::Manifest& manifest) {
  util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string json;
  // Only a type that is not compiled in can fail, and the text would then not decode.
  (void)util::MessageToJsonString(manifest, &json, options);
  return Wrapped(json);
}

absl::StatusOr<v1::Manifest> DecodeManifest(std::string_view text) {
  const size_t first = text.find('\n') + 1;
  const std::string_view json = text.substr(first, text.size() - std::min(first + 2, text.size()));
  if (text != Wrapped(json)) return absl::DataLossError("it does not match its checksum");

  // A later version may have more fields, and is to be refused for its version.
  util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  v1::Manifest manifest;
  if (!util::JsonStringToMessage(std::string(json), &manifest, options).ok()) {
    return absl::DataLossError("it is not a manifest");
  }
  const absl::Status status = CheckManifest(manifest);
  if (absl::IsInvalidArgument(status)) return absl::DataLossError(status.message());
  ES_RETURN_IF_ERROR(status);
  return manifest;
}

std::string FilesFolder(uint64_t id) { return absl::StrFormat("parts/%016x", id); }

Files FilesOf(const v1::Manifest& manifest) {
  Files files;
  for (const v1::SavedTable& table : manifest.tables()) {
    for (const v1::SavedFile& file : table.files()) files[file.path()] = &file;
  }
  return files;
}

v1::CheckpointInfo InfoOf(const v1::Manifest& manifest) {
  v1::CheckpointInfo info;
  info.set_name(manifest.name());
  info.set_id(manifest.id());
  info.set_time(manifest.time());
  info.set_shard_count(manifest.shard_count());
  info.set_increments(manifest.increments());
  const std::string own = FilesFolder(manifest.id());
  for (const v1::SavedTable& table : manifest.tables()) {
    (*info.mutable_steps())[table.definition().name()] = table.step();
    for (const v1::SavedFile& file : table.files()) {
      info.set_bytes(info.bytes() + file.bytes());
      if (absl::StartsWith(file.path(), own)) {
        info.set_written_bytes(info.written_bytes() + file.bytes());
      }
    }
  }
  return info;
}

}  // namespace embedshard
