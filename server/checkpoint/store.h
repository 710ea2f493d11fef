#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/checkpoint/file_system.h"

namespace embedshard::server {

// The checkpoints in one directory. A checkpoint exists if its manifest does, and a manifest names
// every file that it needs, so any one can be deleted. The holder of the fleet's lease alone may
// call the methods that change the directory.
class Store {
 public:
  struct Entry {
    std::string name;
    absl::StatusOr<v1::Manifest> manifest;
  };

  Store(std::string root, FileSystem& files) : root_(std::move(root)), files_(files) {}

  FileSystem& files() const { return files_; }
  std::string PathOf(const std::string& relative) const { return root_ + "/" + relative; }
  // Syncs a folder, and each above it as far as the directory.
  absl::Status SyncUpFrom(std::string folder) const;

  // Oldest first, after those that are damaged.
  absl::StatusOr<std::vector<Entry>> List() const;
  absl::StatusOr<v1::Manifest> Read(const std::string& name) const;

  absl::StatusOr<v1::Manifest> Commit(const v1::CommitRequest& request) const;
  absl::Status Delete(const std::string& name) const;
  // Removes the folders of parts that no checkpoint needs, apart from that of the save `in_use`.
  // Removes none while a manifest is damaged.
  absl::Status Sweep(uint64_t in_use = 0) const;

 private:
  absl::Status CheckFilesAreHere(const v1::Manifest& manifest) const;
  absl::Status Prune(const v1::Manifest& latest, int keep) const;

  const std::string root_;
  FileSystem& files_;
};

}  // namespace embedshard::server
