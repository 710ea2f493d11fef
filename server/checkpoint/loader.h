#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/state/shard_state.h"
#include "server/store/file_threads.h"
#include "server/store/store.h"
#include "wire/stored/data_file.h"

namespace embedshard::server {

// Reads this shard's share of a checkpoint, whatever fleet saved it. A file that is missing or
// damaged is DATA_LOSS, with its path. The state and the store must outlive it.
class Loader {
 public:
  // The manifest has passed CheckManifest. `tables` are its own, from restore_plan.h. They
  // replace all that `scope` has or, if it is `partial`, only those of their names.
  Loader(v1::Manifest manifest, std::vector<SharedTable> tables, ShardState& state,
         const Store& store, Namespace scope = kEveryNamespace, bool partial = false);

  const v1::Manifest& manifest() const { return manifest_; }
  const std::vector<SharedTable>& tables() const { return tables_; }
  bool partial() const { return partial_; }
  int64_t bytes() const { return bytes_; }  // That each of the next two reads.

  // Reads every file, and checks that the tables would fit. Changes nothing.
  absl::Status Verify(Pacer& pacer);
  // A failure leaves some of the tables.
  absl::Status Load(Pacer& pacer);

 private:
  // One partition.
  struct Target {
    const v1::SavedTable* saved;
    std::shared_ptr<TablePartition> table;  // Not allocated until Load.
    // What this shard's files hold for it. Before Verify, at most this.
    int64_t keys = 0;
    int64_t candidates = 0;
    int64_t rows = 0;  // Counted by Verify, with those that increments repeat.
  };
  struct Source {
    Target* target;
    const v1::SavedFile* file;
  };
  // Gets the files in their order, one at a time, each with the places of this shard's ids.
  using Visit = absl::FunctionRef<absl::Status(const Source&, const DataFile&,
                                               const std::vector<int32_t>& own)>;

  // With `only_ids`, a file's other tensors are checked against its sum but must not be used.
  absl::Status ForEachFile(Pacer& pacer, bool only_ids, Visit visit);
  absl::StatusOr<DataFile> ReadFile(const Source& source, bool only_ids, std::span<char> buffer,
                                    std::vector<int32_t>& own) const;
  std::vector<SharedTable> Replaced() const;
  absl::Status CheckFit() const;
  absl::Status CreateTables();
  absl::Status Put(const Source& source, const DataFile& data, const std::vector<int32_t>& own);

  const v1::Manifest manifest_;
  const std::vector<SharedTable> tables_;
  ShardState& state_;
  Shard& shard_;
  const Store& store_;
  const Namespace scope_;
  const bool partial_;
  std::vector<Target> targets_;
  std::vector<Source> sources_;
  int64_t bytes_ = 0;
};

}  // namespace embedshard::server
