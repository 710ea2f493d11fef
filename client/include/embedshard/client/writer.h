// Updates from the ranks of one training job, each applied exactly once. docs/consistency.md has
// the rules.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "embedshard/client/fleet.h"

namespace embedshard {

// All ranks give the same options, apart from `rank`.
struct WriterOptions {
  // Random, not 0, and new at each launch: one rank calls NewWriterId and tells the others.
  uint64_t id = 0;
  int rank = 0;
  int world_size = 1;
  // All that the writer may update. Opening it closes any earlier writer of the same `job` that has
  // one of them, so only jobs that train one table at the same time need names.
  std::vector<Table> tables;
  std::string job;

  // Synchronous: a step is one update, made of a part from every rank. Otherwise each rank's step
  // is an update of its own, applied as it comes.
  bool synchronous = true;
  // If not synchronous: a rank's step n returns once every other rank has taken n - max_staleness
  // steps, or has closed. Unset: no rank waits for another.
  std::optional<int64_t> max_staleness;

  // How long a rank waits for the others, and a staged update for its decision, up to a day.
  // Unset: FleetOptions::timeout.
  std::optional<std::chrono::milliseconds> timeout;
  // Goes on even if an earlier writer left an update on only some shards.
  bool accept_half_step = false;
};

uint64_t NewWriterId();

// What the sum of the ranks' gradients is divided by. An asynchronous update is never divided.
enum class Reduction : uint8_t {
  kMean,          // The world size, as DDP does.
  kMeanOfActive,  // The ranks that have not left: DDP's divide_by_initial_world_size=False.
  kSum,           // Nothing.
};

// Ranks that have features on one table must agree on its values. The maps are by table name, and
// may hold any of the writer's tables, with or without a feature.
struct StepOptions {
  std::map<std::string, float> lr;              // Left out: the table's optimizer's.
  std::map<std::string, float> gradient_scale;  // Multiplies each row's sum. Left out: 1.
  Reduction reduction = Reduction::kMean;
  // A NaN or an infinity among this rank's gradients or scales means Skip, instead of an error.
  bool skip_non_finite = false;
  Streams streams;

  // For many tables, these are quicker than the maps, which they override: each is empty, or has a
  // value for each of WriterOptions::tables.
  std::vector<float> lr_by_place;
  std::vector<float> gradient_scale_by_place;
  // The caller has found the gradients finite, so they need not be read for that. If it is wrong,
  // the step is refused, or the rows that it would spoil are left as they were.
  bool known_finite = false;
  // Step may return while a shard in this process still reads the gradients, as a kernel launched
  // on their stream would. Later lookups see the update all the same.
  bool in_stream_order = false;
};

// All ranks must agree on these.
struct CommitOptions {
  std::map<std::string, float> lr;              // Left out: as staged.
  std::map<std::string, float> gradient_scale;  // Multiplies the staged scale. Left out: 1.
};

// The same on every rank of a synchronous writer.
struct StepResult {
  // A rank has skipped the step: no row has changed, and nothing is staged.
  bool skipped = false;
  // From Stage, for each table on which any rank has a feature: the squared L2 norm of its rows'
  // gradients, each summed over all ranks, then reduced and scaled.
  std::map<std::string, double> squared_norms;
};

// One rank's handle. Cheap to copy; one call at a time, or the second is FAILED_PRECONDITION.
//
// In each step every rank makes one call of Step, Stage, Skip or Fail. Ranks may not mix Step
// and Stage. After a Stage that was not skipped, each calls Commit, Skip or Fail. An asynchronous
// rank does the same, alone.
//
// Errors that change no row, after which the writer takes the next step:
//   INVALID_ARGUMENT     This rank's input is bad, or the ranks disagree.
//   ABORTED              Another rank's input is bad. The message has its number and its error.
//   RESOURCE_EXHAUSTED   The update is over a limit, or a table that refuses is full.
// Errors that end the writer, so that every later call repeats them; ask MayHaveBeenApplied:
//   DEADLINE_EXCEEDED    The message names the ranks that did not come.
//   FAILED_PRECONDITION  A newer writer has closed this one, or a rank that is needed has closed.
//   DATA_LOSS            Only some shards applied the update, or a shard has lost its rows.
//   A shard that stays silent through FleetOptions::retry_timeout, and an interrupted call.
class Writer {
 public:
  // Does not wait for the other ranks. DATA_LOSS: see WriterOptions::accept_half_step.
  static absl::StatusOr<Writer> Open(const Fleet& fleet, const WriterOptions& options);

  // Sends this rank's part, which may be empty, and returns when the update has been applied on
  // every shard. Each table on which any rank has a feature takes one optimizer step. Features and
  // gradients are as for Fleet::Update.
  absl::StatusOr<StepResult> Step(std::span<const SavedFeature> features,
                                  std::span<const ConstMatrixView> gradients,
                                  const StepOptions& options = {}) const;

  // As Step, but returns once the gradients have been copied, and sends them in the background. The
  // fleet's later lookups wait for the step. Its failure is returned once: by the first of those,
  // or by this writer's next call, which then does nothing else. Each rank needs a Fleet of its
  // own.
  absl::Status BeginStep(std::span<const SavedFeature> features,
                         std::span<const ConstMatrixView> gradients,
                         const StepOptions& options = {}) const;
  // Waits for that step. So does the destructor, which prints a failure that nobody has been given.
  absl::Status Wait() const;

  // As Step, but the shards only hold the update, and say what its norm is.
  absl::StatusOr<StepResult> Stage(std::span<const SavedFeature> features,
                                   std::span<const ConstMatrixView> gradients,
                                   const StepOptions& options = {}) const;
  // Applies the staged update, unless another rank skips it.
  absl::StatusOr<StepResult> Commit(const CommitOptions& options = {}) const;

  // Makes this step, staged or not, change no row. Waits for the other ranks as Step does.
  absl::Status Skip() const;

  // Makes this step, staged or not, fail on the other ranks with ABORTED and `reason`. Does not
  // wait for them. Step, Stage and Commit do this themselves when their input is bad.
  absl::Status Fail(const std::string& reason) const;

  // Says that this rank takes no more steps: asynchronous ranks stop waiting for it, and
  // synchronous ones fail at once. The destructor calls no shard. Does nothing the second time.
  absl::Status Close() const;

  // As Close, but synchronous ranks go on without this one: for a rank that has no more batches.
  absl::Status Leave() const;

  bool staged() const;  // True between a Stage and its decision.

 private:
  class State;

  explicit Writer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace embedshard
