// Reads a checkpoint without a fleet. docs/serving.md has an example.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/client/checkpoint.h"
#include "embedshard/client/table.h"

namespace embedshard {
namespace client {
struct OpenedCheckpoint;
}  // namespace client

// Cheap to copy; any thread may call it.
class SavedCheckpoint {
 public:
  // `directory` is the shards' --checkpoint_dir, and `space` the namespace that has saved it.
  static absl::StatusOr<SavedCheckpoint> Open(const std::string& directory, const std::string& name,
                                              const std::string& space = "");

  Checkpoint info() const;
  std::vector<TableDefinition> tables() const;  // Sorted by name.

  // As Table::ExportWith, with one of the checkpoint's files in memory at a time. DATA_LOSS names a
  // file that is damaged.
  absl::StatusOr<Exported> Export(const std::string& table, const std::string& path,
                                  const ExportOptions& options = {}) const;

  const client::OpenedCheckpoint& state() const { return *state_; }  // For the library itself.

 private:
  explicit SavedCheckpoint(std::shared_ptr<const client::OpenedCheckpoint> state)
      : state_(std::move(state)) {}

  std::shared_ptr<const client::OpenedCheckpoint> state_;
};

}  // namespace embedshard
