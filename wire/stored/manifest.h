// A manifest as the text of its file. docs/checkpoint-format.md describes it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "wire/checkpoint_name.h"

namespace embedshard {

inline constexpr int kFormatVersion = 1;
inline constexpr int64_t kLargestFileBytes = int64_t{64} << 20;

// The version is known, the definitions are good, and every path stays in the directory.
absl::Status CheckManifest(const v1::Manifest& manifest);

std::string EncodeManifest(const v1::Manifest& manifest);
// The result has passed CheckManifest. The caller adds the file's name to an error.
absl::StatusOr<v1::Manifest> DecodeManifest(std::string_view text);

// A checkpoint's manifest is its name and this, in its namespace's folder.
inline constexpr char kManifestSuffix[] = ".manifest.json";

inline std::string FolderOfNamespace(const std::string& directory, const std::string& space) {
  return space.empty() ? directory : directory + "/namespaces/" + space;
}

// The folder, from the checkpoint directory, of the files that one save writes.
std::string FilesFolder(uint64_t id);

// By path. They point into a manifest.
using Files = std::map<std::string, const v1::SavedFile*>;
Files FilesOf(const v1::Manifest& manifest);

v1::CheckpointInfo InfoOf(const v1::Manifest& manifest);

}  // namespace embedshard
