#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/store/damage.h"
#include "server/store/file_system.h"

namespace embedshard::server {

// The checkpoints in one directory. A checkpoint exists if its manifest does, and a manifest names
// every file that it needs, so any one can be deleted. Commit, Remove and Sweep are for shard 0,
// one at a time; any thread may call the rest.
class Store {
 public:
  // What is kept in memory of a manifest, which may be large.
  struct Summary {
    explicit Summary(const v1::Manifest& manifest);

    // A fleet that has been reset saves no tables, and then untrained ones.
    enum class Substance : uint8_t { kEmpty, kUntrained, kTrained };

    v1::CheckpointInfo info;
    int64_t sequence;
    Substance substance = Substance::kEmpty;
    std::vector<std::string> folders;  // Of its files, sorted.
    std::string own_folder;            // The one of those that it wrote, if any.
  };
  struct Entry {
    // Worth restoring, as far as is known.
    bool usable() const {
      return summary.ok() && damage.empty() && (*summary)->substance != Summary::Substance::kEmpty;
    }
    uint64_t id() const { return summary.ok() ? (*summary)->info.id() : 0; }
    v1::CheckpointInfo Info() const;

    std::string name;
    absl::StatusOr<std::shared_ptr<const Summary>> summary;
    std::string damage;  // To its files.
  };
  struct Committed {
    v1::Manifest manifest;
    // If it has replaced a checkpoint that might be whole where it is not: that one's new name.
    std::string set_aside;
  };

  Store(const std::string& root, FileSystem& files)
      : root_(root), files_(files), damage_(root, files) {}

  // A primary that has slept may have been replaced. `fence` fails if so, and is asked after the
  // directory has been read and before a checkpoint is changed. Set it before other threads come.
  void set_fence(std::function<absl::Status()> fence) { fence_ = std::move(fence); }

  const std::string& root() const { return root_; }
  FileSystem& files() const { return files_; }
  const DamageRecord& damage() const { return damage_; }
  std::string PathOf(const std::string& relative) const { return root_ + "/" + relative; }
  // Syncs a folder, and each above it as far as the directory.
  absl::Status SyncUpFrom(std::string folder) const;

  // Which manifests a listing reads. For the rest, it goes by what it has read before.
  enum class Reading : uint8_t {
    kAll,
    kChanged,
    kSomeChanged,  // New names, and those that have changed among a few dozen, which take turns.
  };
  // Oldest first, after those whose manifests are damaged.
  absl::StatusOr<std::vector<Entry>> List(Reading reading = Reading::kAll) const;
  absl::StatusOr<Entry> Find(uint64_t id) const;
  absl::StatusOr<v1::Manifest> Read(const std::string& name) const;
  // FAILED_PRECONDITION if another checkpoint has taken its name.
  absl::StatusOr<v1::Manifest> Read(const Entry& entry) const;

  // Makes the folder for a save's parts, marked so that Sweep takes it if the save fails.
  absl::Status BeginSave(uint64_t id);
  absl::StatusOr<Committed> Commit(const v1::CommitRequest& request);
  // Deletes a checkpoint's manifest, and leaves its parts to Sweep.
  absl::Status Remove(const std::string& name);
  // Removes the folders of parts that neither `entries` nor a fresh listing needs, apart from that
  // of the save `in_use` and those that someone may be copying in. Removes none while a manifest is
  // damaged.
  absl::Status Sweep(std::span<const Entry> entries, uint64_t in_use = 0);

 private:
  struct Known {
    uint64_t stamp;
    std::shared_ptr<const Summary> summary;
  };

  Entry Describe(const std::string& name, Reading reading, const Damage& damage) const;
  absl::StatusOr<std::shared_ptr<const Summary>> Summarize(const std::string& name,
                                                           Reading reading) const;
  void Forget(const std::string& name) const;
  absl::Status AddBase(const v1::CommitRequest& request, v1::Manifest& manifest) const;
  absl::Status CheckFilesAreHere(const v1::Manifest& manifest) const;
  // Notes that a checkpoint's folders are this fleet's to delete, once no other needs them.
  void Release(const std::string& name);
  absl::StatusOr<bool> MayBeArriving(const std::string& folder) const;

  const std::string root_;
  FileSystem& files_;
  const DamageRecord damage_;
  std::function<absl::Status()> fence_ = absl::OkStatus;
  mutable std::atomic<size_t> listings_ = 0;
  mutable Mutex known_mutex_;
  mutable std::unordered_map<std::string, Known> known_ ABSL_GUARDED_BY(known_mutex_);  // By name.
  Mutex mutex_;
  std::set<std::string> released_ ABSL_GUARDED_BY(mutex_);
};

// Null if there is none.
const Store::Entry* LatestUsable(std::span<const Store::Entry> entries);

}  // namespace embedshard::server
