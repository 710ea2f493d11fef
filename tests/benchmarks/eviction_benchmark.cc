// Times a shard's updates of a keyed table as it nears 90% full, and then when it is full and drops
// a row for each new id.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <iostream>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/engine/shard.h"
#include "tests/keyed/op_memory.h"

ABSL_FLAG(std::string, device, "auto", "auto, cpu or cuda:N.");
ABSL_FLAG(int64_t, rows, 10'000'000, "The table's capacity.");
ABSL_FLAG(int64_t, steps, 4000, "Timed updates for each mean.");

namespace embedshard::benchmarks {
namespace {

using server::Shard;
using server::Timing;
using Ids = std::vector<int64_t>;

constexpr int64_t kDim = 16;
constexpr int64_t kBatch = 8192;
constexpr int64_t kNewIds = 82;
constexpr int64_t kFillIds = 1 << 20;

enum class Case : uint8_t { kLeastRecent, kLeastFrequent, kExpiry, kAdmission };

struct Times {
  double mean = 0;
  double longest = 0;
};

// Ids count up. The first ones come a few at a time and are never used again: these are what goes.
class History {
 public:
  History(Shard& shard, Case which)
      : shard_(shard),
        which_(which),
        rows_(absl::GetFlag(FLAGS_rows)),
        steps_(absl::GetFlag(FLAGS_steps)) {}

  absl::Status Run(const char* name) {
    ES_RETURN_IF_ERROR(Create());
    const server::Storage& storage = table_->storage();
    const server::Directory& directory = storage.candidates ? *storage.candidates : *storage.keys;
    for (int64_t i = 0; i < steps_; ++i) ES_RETURN_IF_ERROR(Update(NewIds(kNewIds)).status());
    if (which_ != Case::kAdmission) known_ = {next_id_, rows_ * 9 / 10 - steps_ * kNewIds};
    ES_RETURN_IF_ERROR(Fill(directory, directory.limit() * 9 / 10 - steps_ * kNewIds));
    ES_ASSIGN_OR_RETURN(const Times filling, Measure());
    ES_RETURN_IF_ERROR(Fill(directory, directory.limit()));
    ES_ASSIGN_OR_RETURN(const Times full, Measure());
    absl::PrintF("%-16s %10.1f %10.1f %6.2f %12.0f\n", name, filling.mean * 1e6, full.mean * 1e6,
                 full.mean / filling.mean, full.longest * 1e6);
    std::fflush(stdout);

    const int64_t gone =
        which_ == Case::kExpiry ? table_->counters().expired.load() : directory.released();
    if (gone != steps_ * kNewIds || directory.live() != directory.limit()) {
      return absl::InternalError(absl::StrFormat("%d ids went, want %d", gone, steps_ * kNewIds));
    }
    Timing timing;
    return shard_.Drop("t", 0, false, timing);
  }

 private:
  static int64_t FillSteps(int64_t ids) { return (ids + kFillIds - 1) / kFillIds; }

  absl::Status Create() {
    Keys keys{.capacity = rows_, .when_full = WhenFull::kEvictLeastRecent};
    if (which_ == Case::kLeastFrequent) keys.when_full = WhenFull::kEvictLeastFrequent;
    if (which_ == Case::kAdmission) keys.admit_after = 2;
    if (which_ == Case::kExpiry) {  // All the steps before the table is full.
      keys.time_to_live = 2 * steps_ + FillSteps(rows_ * 9 / 10 - 2 * steps_ * kNewIds) +
                          FillSteps(rows_ - rows_ * 9 / 10);
    }
    Timing timing;
    ES_ASSIGN_OR_RETURN(const auto held,
                        shard_.Create({.name = "t", .dim = kDim, .keys = keys}, 1, timing));
    table_ = held->first();
    ES_ASSIGN_OR_RETURN(gradient_, RandomMatrix(shard_, kFillIds, kDim, 1, memory_));
    // Here it is the counts that fill, and the rows are written.
    while (which_ == Case::kAdmission && next_id_ < rows_ * 9 / 10) {
      server::RowsOp op{{.tables = {table_}}};
      const Ids ids = NewIds(std::min(kFillIds, rows_ * 9 / 10 - next_id_));
      ES_ASSIGN_OR_RETURN(op.features.emplace_back().ids, Upload(shard_, ids, op));
      ES_RETURN_IF_ERROR(shard_.Write(op, timing));
    }
    known_ = {0, next_id_};
    return absl::OkStatus();
  }

  Ids NewIds(int64_t count) {
    Ids ids(count);
    std::iota(ids.begin(), ids.end(), std::exchange(next_id_, next_id_ + count));
    return ids;
  }

  // In seconds: of the process's CPU on a CPU, and on the clock on a GPU.
  absl::StatusOr<double> Update(const Ids& ids) {
    server::UpdateOp op{{.tables = {table_}}, {gradient_.Rows(0, std::ssize(ids))}, {0.01F}, {1}};
    ES_ASSIGN_OR_RETURN(op.features.emplace_back().ids, Upload(shard_, ids, op));
    Timing timing;
    const std::clock_t start = std::clock();
    ES_RETURN_IF_ERROR(shard_.Update(op, timing));
    if (!shard_.backend().is_host()) return timing.kernel;
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  }

  absl::Status Fill(const server::Directory& directory, int64_t ids) {
    while (directory.live() < ids) {
      ES_RETURN_IF_ERROR(Update(NewIds(std::min(kFillIds, ids - directory.live()))).status());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Times> Measure() {
    std::uniform_int_distribution<int64_t> known(known_.first, known_.second - 1);
    Times times;
    for (int64_t step = 0; step < steps_; ++step) {
      Ids ids = NewIds(kNewIds);
      while (std::ssize(ids) < kBatch) ids.push_back(known(random_));
      ES_ASSIGN_OR_RETURN(const double seconds, Update(ids));
      times = {times.mean + seconds / static_cast<double>(steps_),
               std::max(times.longest, seconds)};
    }
    return times;
  }

  Shard& shard_;
  const Case which_;
  const int64_t rows_;
  const int64_t steps_;
  std::shared_ptr<server::TablePartition> table_;
  server::Op memory_;
  MatrixView gradient_;
  int64_t next_id_ = 0;
  std::pair<int64_t, int64_t> known_;  // The range of the ids in a batch that are not new.
  std::mt19937_64 random_{1};          // NOLINT(cert-*): every run has the same ids.
};

absl::Status Run() {
  const int64_t steps = absl::GetFlag(FLAGS_steps);
  if (steps < 1 || steps > absl::GetFlag(FLAGS_rows) / 1500) {
    return absl::InvalidArgumentError("want --steps from 1 to --rows / 1500");
  }
  ES_ASSIGN_OR_RETURN(auto backend, kernels::OpenBackend(absl::GetFlag(FLAGS_device), 1));
  absl::PrintF("%s (%s). Microseconds %s.\n%-16s %10s %10s %6s %12s\n", backend->device(),
               backend->description(),
               backend->is_host() ? "of one thread's CPU time" : "on the clock", "", "90% full",
               "full", "ratio", "longest full");
  Shard shard({}, std::move(backend), {}, [](const absl::Status& /*failure*/) {});
  ES_RETURN_IF_ERROR(History(shard, Case::kLeastRecent).Run("least recent"));
  ES_RETURN_IF_ERROR(History(shard, Case::kLeastFrequent).Run("least frequent"));
  ES_RETURN_IF_ERROR(History(shard, Case::kExpiry).Run("time to live"));
  return History(shard, Case::kAdmission).Run("admission counts");
}

}  // namespace
}  // namespace embedshard::benchmarks

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("times the updates of full keyed tables");
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = embedshard::benchmarks::Run();
  if (!status.ok()) std::cerr << "eviction_benchmark: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
