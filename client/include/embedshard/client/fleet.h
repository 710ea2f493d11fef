// A fleet's tables, lookups, updates and checkpoints. Start from Fleet::Connect.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "embedshard/client/checkpoint.h"
#include "embedshard/client/layout.h"
#include "embedshard/client/options.h"
#include "embedshard/client/packing.h"
#include "embedshard/client/shard_status.h"
#include "embedshard/client/statistics.h"
#include "embedshard/client/table.h"

namespace embedshard {

namespace client {
class Prefetch;
struct BegunSave;
struct Route;
class Connection;
}  // namespace client

struct Feature {
  Table table;
  Input input;
};

// What a lookup keeps of one feature for the backward pass. It owns copies of all that it needs,
// never changes, and is cheap to copy.
using SavedFeature = std::shared_ptr<const client::Route>;

struct UpdateOptions {
  // This step's learning rates, by table name. A table that is left out uses its optimizer's.
  std::map<std::string, float> lr;
  Streams streams;  // For features from earlier lookups.
};

struct TableStatus {
  TableDefinition definition;
  std::vector<int64_t> steps;  // The updates that each shard has applied, or -1 if it has no table.
  // Over all shards: on their devices, and in host memory if the table has a GPU budget.
  int64_t memory_bytes = 0;
  int64_t host_memory_bytes = 0;
  int64_t rows = 0;  // In use.
};

// A save that has its cut and is being written. It goes on if this is dropped.
class Saving {
 public:
  bool done() const;
  absl::StatusOr<Checkpoint> Wait() const;

 private:
  friend class Fleet;

  Saving(std::shared_ptr<client::Connection> connection,
         std::shared_ptr<const client::BegunSave> save)
      : connection_(std::move(connection)), save_(std::move(save)) {}

  std::shared_ptr<client::Connection> connection_;
  std::shared_ptr<const client::BegunSave> save_;
};

// A lookup that is under way. Dropping it cancels it.
class Prefetched {
 public:
  // Waits for the rows, and does the rest of Fleet::Lookup. It can succeed only once.
  absl::Status Finish(std::span<const MatrixView> outputs,
                      std::vector<SavedFeature>* saved = nullptr, uintptr_t stream = 0) const;
  // The same, but on a GPU the outputs may be written after this returns, as by LookupPacked.
  absl::Status FinishInStreamOrder(std::span<const MatrixView> outputs,
                                   std::vector<SavedFeature>* saved, uintptr_t stream) const;

 private:
  friend class Fleet;

  explicit Prefetched(std::shared_ptr<client::Prefetch> state) : state_(std::move(state)) {}

  std::shared_ptr<client::Prefetch> state_;
};

// Connections to all the shards of one fleet. Cheap to copy; any thread may call it. Every call
// blocks until the shards have answered, and retries as FleetOptions says; no retry applies a
// change twice. Bad input is INVALID_ARGUMENT and changes no shard. DATA_LOSS means that a shard
// has lost updates, and says which checkpoint to restore.
//
// All that it does stays in its namespace, apart from resizes and switchovers.
//
// gRPC does not survive fork. In the child of a process that has connected, every call that can
// fail is FAILED_PRECONDITION at once, Connect included, and handles can be destroyed safely.
class Fleet {
 public:
  // Fails unless the addresses name each shard of one fleet exactly once.
  static absl::StatusOr<Fleet> Connect(const FleetOptions& options = {});

  // These two are as of the last call to the shards.
  int shard_count() const;
  std::vector<std::string> addresses() const;  // In the order of the shards.
  std::vector<ShardStatus> Shards() const;     // Likewise.

  // Creates the table, or attaches to it if it exists with this definition. Many clients may do so
  // at once. ALREADY_EXISTS names a field that differs. DATA_LOSS means that a shard has lost its
  // part of a table that was trained or written. A failure takes back the parts that it made.
  absl::StatusOr<Table> CreateTable(const TableDefinition& definition) const;
  // The same, but a new table counts as having had `step` updates, which Adam's state needs.
  absl::StatusOr<Table> CreateTableAtStep(const TableDefinition& definition, int64_t step) const;
  // Attaches to a table that exists.
  absl::StatusOr<Table> OpenTable(const std::string& name) const;
  // NOT_FOUND if no shard has the table.
  absl::Status DropTable(const std::string& name) const;
  absl::StatusOr<std::vector<TableStatus>> ListTables() const;  // Sorted by name.

  // Looks up all features in one round trip. Each has one output, of any type and row stride and a
  // column stride of 1, whose contents mean nothing after a failure. If `saved` is given, it is
  // set to one entry for each feature.
  absl::Status Lookup(std::span<const Feature> features, std::span<const MatrixView> outputs,
                      std::vector<SavedFeature>* saved = nullptr, Device device = {}) const;

  // Begins such a lookup, for outputs of these types, and returns once it has copied the ids. The
  // rows have exactly those of this Fleet's updates that were begun before this call.
  absl::StatusOr<Prefetched> Prefetch(std::span<const Feature> features,
                                      std::span<const DType> dtypes, Device device = {}) const;
  // The same, but the rows have all of this Fleet's updates that were begun before Finish. The ids
  // are checked and routed now, and the rows are fetched once the next step has been taken.
  absl::StatusOr<Prefetched> PrefetchExact(std::span<const Feature> features,
                                           std::span<const DType> dtypes, Device device = {}) const;

  // Checks and copies a batch, in one pass for all of its features. Calls no shard.
  absl::StatusOr<PackedBatch> Pack(const Packing& packing, const Jagged& jagged,
                                   Device device = {}) const;
  // Looks up batches that are on one device in one round trip. Each has one output and one saved
  // feature, whose gradient has the output's shape. On a GPU, the outputs may be written after this
  // returns, in the order of `stream`.
  absl::Status LookupPacked(std::span<const PackedBatch> batches,
                            std::span<const MatrixView> outputs,
                            std::vector<SavedFeature>* saved = nullptr, uintptr_t stream = 0) const;
  // As Prefetch or PrefetchExact, for one batch.
  absl::StatusOr<Prefetched> PrefetchPacked(const PackedBatch& batch, DType dtype,
                                            bool exact) const;

  // Sums each row's gradients over all features, then takes one optimizer step on every table that
  // a feature names. Each feature has one gradient, of any type and strides. The update is atomic
  // on each shard; after a failure, ask MayHaveBeenApplied. kMax costs a lookup first.
  absl::Status Update(std::span<const Feature> features, std::span<const ConstMatrixView> gradients,
                      const UpdateOptions& options = {}, Device device = {}) const;

  // The same for features from any earlier lookups, whose ids are not checked or routed again.
  // kMax sends its gradients to the ids that won at the lookup.
  absl::Status Update(std::span<const SavedFeature> features,
                      std::span<const ConstMatrixView> gradients,
                      const UpdateOptions& options = {}) const;

  // Writes the gradient of each id's weight, from the rows as they were at the lookup, which must
  // have been kSum with `by_rows`. Calls no shard. It leaves alone the ids of a packed batch that
  // no feature reads.
  absl::Status PerSampleWeightGradients(const SavedFeature& feature,
                                        const ConstMatrixView& gradient, std::span<float> result,
                                        uintptr_t stream = 0) const;

  // Saves every table, cut at one step of each writer, in place of any checkpoint of this name.
  // Updates wait only for the cut. DATA_LOSS if the shards hold half a step, and
  // DEADLINE_EXCEEDED if an update stays on its way to some of them.
  absl::StatusOr<Checkpoint> Save(const std::string& name, const SaveOptions& options = {}) const;
  // The same, but it returns at the cut, and `progress` is called on another thread. A later
  // failure is printed on standard error, and returned by Saving::Wait or else by the next save or
  // AwaitSaves. The last copy of the Fleet waits for the save as it is destroyed.
  absl::StatusOr<Saving> BeginSave(const std::string& name, const SaveOptions& options = {}) const;
  absl::Status AwaitSaves() const;
  // Completes or drops the updates that dead trainers have left unfinished, as a new writer or a
  // save does. With `accept_half_step`, the shards then go on from any half step that cannot be
  // completed, which closes that job's writer.
  absl::Status Heal(bool accept_half_step = false) const;
  // Replaces all tables with a checkpoint's, or the latest's if `name` is empty, whatever fleet
  // saved it. Nothing changes unless it is whole and fits. Every writer ends. Handles to tables
  // whose definitions are as saved stay good, but other clients must call Refresh.
  absl::StatusOr<Checkpoint> Restore(const std::string& name = "",
                                     const Progress& progress = nullptr) const;
  // The same for some of its tables. The others keep their rows, but every writer still ends.
  absl::StatusOr<Checkpoint> RestoreTables(const std::string& name,
                                           std::span<const std::string> tables,
                                           const Progress& progress = nullptr) const;

  // Deletes all tables. Use it when a shard has lost data and there is no checkpoint.
  absl::Status Reset() const;
  // Accepts the rows that the shards have now, after another client's restore.
  absl::Status Refresh() const;
  absl::StatusOr<std::vector<Checkpoint>> Checkpoints() const;  // Oldest first.
  // Reads the files of a checkpoint, or of all if `name` is empty, while training goes on.
  // DATA_LOSS names those that are damaged, and Checkpoints shows them from then on.
  absl::Status Verify(const std::string& name = "", const Progress& progress = nullptr) const;
  absl::Status DeleteCheckpoint(const std::string& name) const;

  // Each shard's copies, or none if it has only one address.
  std::vector<std::vector<CopyStatus>> Copies() const;
  // Makes a backup the shard's primary, and returns once that serves. FAILED_PRECONDITION if none
  // is in step. It waits for a save or a restore, up to the retry timeout.
  absl::Status Switchover(int shard) const;
  // Returns once every copy of every shard is in step. DEADLINE_EXCEEDED names one that is not.
  absl::Status WaitUntilReplicated(std::chrono::milliseconds timeout) const;

  // Where each table's partitions are, and why. Sorted by name.
  absl::StatusOr<std::vector<TablePlacement>> Layout() const;
  // Moves the tables to a fleet with more shards or fewer, or evens out the load of this one, while
  // it trains. All clients follow by themselves. A failure leaves the old layout or the new.
  // RESOURCE_EXHAUSTED gives the sizes, before anything has changed.
  absl::StatusOr<Resized> Resize(const ResizeOptions& options = {}) const;

  // These two never wait for a shard.
  Statistics statistics() const;
  TrainerTimes times() const;

  // Changes whenever the definition of one of its Tables has, after an alter or a restore.
  int64_t redefinitions() const;

 private:
  friend class Table;
  friend class Writer;

  explicit Fleet(std::shared_ptr<client::Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<client::Connection> connection_;
};

// Given the result of an update: false if it is certain that no shard applied it. If true, sending
// the update again could apply it twice.
bool MayHaveBeenApplied(const absl::Status& update_status);

}  // namespace embedshard
