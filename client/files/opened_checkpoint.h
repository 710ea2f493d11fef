#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/files/export_file.h"
#include "embedshard/v1/manifest.pb.h"

namespace embedshard::client {

// What a SavedCheckpoint is a handle to.
struct OpenedCheckpoint {
  static absl::StatusOr<OpenedCheckpoint> Open(const std::string& directory,
                                               const std::string& name, const std::string& space);

  // NOT_FOUND lists the tables that it has.
  absl::StatusOr<const v1::SavedTable*> Find(const std::string& table) const;
  // Takes the file from Begin to CheckComplete.
  absl::Status Fill(const std::string& table, ExportFile& file, const ExportOptions& options) const;

  std::string folder;
  v1::Manifest manifest;  // It has passed CheckManifest.
};

}  // namespace embedshard::client
