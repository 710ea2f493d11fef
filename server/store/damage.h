#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "embedshard/v1/manifest.pb.h"
#include "server/store/file_system.h"

namespace embedshard::server {

// What is wrong with each file, by its path as a manifest gives it.
using Damage = std::map<std::string, std::string>;

// What is wrong with the first of a checkpoint's files that is damaged, or nothing.
std::string DamageTo(const v1::Manifest& manifest, const Damage& damage);

// The files of a checkpoint directory that have been found damaged. It is kept in the directory, so
// that it outlasts restarts and all shards share it. Any thread of any shard may call it.
class DamageRecord {
 public:
  DamageRecord(std::string root, FileSystem& files) : root_(std::move(root)), files_(files) {}

  absl::StatusOr<Damage> All() const;
  // Reads a file as ReadSummed does, and records whether it is as listed. DATA_LOSS if it is not.
  absl::Status ReadChecked(const v1::SavedFile& file, std::span<char> to, size_t kept) const;
  // As that, but looks only at its size.
  absl::Status CheckSize(const v1::SavedFile& file) const;
  absl::Status Forget(const std::string& path) const;

 private:
  std::string PathOf(const v1::SavedFile& file) const { return root_ + "/" + file.path(); }
  std::string EntryFor(const std::string& path) const;
  absl::Status Note(const v1::SavedFile& file, const absl::Status& failure) const;

  const std::string root_;
  FileSystem& files_;
};

}  // namespace embedshard::server
