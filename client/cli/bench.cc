#include <algorithm>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/size_text.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/cli/commands.h"
#include "client/cli/signals.h"
#include "client/cli/text.h"
#include "embedshard/client/writer.h"

namespace embedshard::cli {
namespace {

constexpr int kWarmUpSteps = 5;

// Bags of uniformly random ids on each table. The rows that come back are sent as the gradients.
class Load {
 public:
  Load(const std::vector<Table>& tables, const BenchOptions& options)
      : options_(options),
        ids_(options.tables * options.batch * options.bag),
        offsets_(options.batch + 1),
        values_(options.tables * options.batch * options.dim) {
    for (int64_t b = 0; b <= options.batch; ++b) offsets_[b] = b * options.bag;
    const int64_t ids = options.batch * options.bag;
    for (int64_t t = 0; t < options.tables; ++t) {
      features_.push_back({tables[t],
                           {.ids = std::span<const int64_t>(ids_).subspan(t * ids, ids),
                            .offsets = std::span<const int64_t>(offsets_),
                            .pooling = Pooling::kMean}});
      outputs_.push_back(
          {&values_[t * options.batch * options.dim], DType::kFloat32, options.batch, options.dim});
      gradients_.emplace_back(outputs_.back());
    }
  }

  void Draw() {
    std::uniform_int_distribution<int64_t> any_row(0, options_.rows - 1);
    for (int64_t& id : ids_) id = any_row(random_);
  }
  absl::Status Lookup(const Fleet& fleet) { return fleet.Lookup(features_, outputs_, &saved_); }
  absl::Status Update(const Fleet& fleet) { return fleet.Update(saved_, gradients_); }

 private:
  const BenchOptions options_;
  std::mt19937_64 random_{std::random_device()()};
  std::vector<int64_t> ids_, offsets_;
  std::vector<float> values_;
  std::vector<Feature> features_;
  std::vector<MatrixView> outputs_;
  std::vector<ConstMatrixView> gradients_;
  std::vector<SavedFeature> saved_;
};

Line Percentiles(const char* name, std::vector<double> seconds) {
  std::ranges::sort(seconds);
  const auto at = [&](size_t percent) {
    return absl::StrFormat("%.3f", 1e3 * seconds[(seconds.size() * percent + 99) / 100 - 1]);
  };
  return {name, at(50), at(99)};
}

void PrintPhases(const Statistics& before, const Statistics& after, int64_t steps) {
  const auto bytes = [&](int64_t Statistics::* field) {
    return BytesText((after.*field - before.*field) / steps);
  };
  absl::PrintF("\nA step sends %s, receives %s and shares %s.\n\n", bytes(&Statistics::sent_bytes),
               bytes(&Statistics::received_bytes), bytes(&Statistics::shared_bytes));
  const auto stage = [&](const char* name, double Statistics::* field) -> Line {
    const double seconds = (after.*field - before.*field) / static_cast<double>(steps);
    return {name, absl::StrFormat("%.3f", 1e3 * seconds)};
  };
  PrintColumns({{"STAGE", "MEAN MS"},
                stage("route", &Statistics::route_seconds),
                stage("upload", &Statistics::upload_seconds),
                stage("call", &Statistics::call_seconds),
                stage("  shard queue", &Statistics::shard_queue_seconds),
                stage("  shard check", &Statistics::shard_check_seconds),
                stage("  shard kernels", &Statistics::shard_kernel_seconds),
                stage("download", &Statistics::download_seconds),
                stage("combine", &Statistics::combine_seconds)});
}

absl::Status CheckOptions(const BenchOptions& options) {
  for (const int64_t value :
       {options.tables, options.rows, options.dim, options.batch, options.bag, options.steps}) {
    if (value < 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("got ", value,
                       ", want --tables, --rows, --dim, --batch, --bag and --steps of at least 1"));
    }
  }
  const double elements = static_cast<double>(options.tables) * static_cast<double>(options.batch) *
                          static_cast<double>(std::max(options.dim, options.bag));
  if (elements > INT32_MAX) {
    return absl::InvalidArgumentError("a step would have 2^31 ids or values; lower --batch");
  }
  return absl::OkStatus();
}

absl::Status TimeSteps(const Fleet& fleet, Load& load, int64_t steps) {
  std::vector<double> lookups, updates, totals;
  Statistics before;
  for (int64_t step = -kWarmUpSteps; step < steps; ++step) {
    if (Signalled()) return absl::CancelledError("stopped");
    if (step == 0) before = fleet.statistics();
    load.Draw();
    const Clock::time_point start = Clock::now();
    ES_RETURN_IF_ERROR(load.Lookup(fleet));
    const Clock::time_point middle = Clock::now();
    ES_RETURN_IF_ERROR(load.Update(fleet));
    const double update = Seconds(Clock::now() - middle);
    const double lookup = Seconds(middle - start);
    if (step < 0) continue;
    lookups.push_back(lookup);
    updates.push_back(update);
    totals.push_back(lookup + update);
  }
  PrintColumns({{"CALL", "P50 MS", "P99 MS"},
                Percentiles("lookup", lookups),
                Percentiles("update", updates),
                Percentiles("step", totals)});
  PrintPhases(before, fleet.statistics(), steps);
  return absl::OkStatus();
}

}  // namespace

absl::Status Bench(const Fleet& fleet, const BenchOptions& options) {
  ES_RETURN_IF_ERROR(CheckOptions(options));
  CatchSignals();
  std::vector<Table> tables;
  const absl::Cleanup drop = [&] {
    for (const Table& table : tables) {
      const absl::Status dropped = fleet.DropTable(table.name());
      if (!dropped.ok())
        absl::FPrintF(stderr, "embedshard: %s is left: %s\n", table.name(), dropped.message());
    }
  };
  const uint64_t run = NewWriterId();
  for (int64_t t = 0; t < options.tables; ++t) {
    if (Signalled()) return absl::CancelledError("stopped");
    const TableDefinition definition{
        .name = absl::StrFormat("bench-%x-%d", run, t), .rows = options.rows, .dim = options.dim};
    ES_ASSIGN_OR_RETURN(const Table table, fleet.CreateTable(definition));
    tables.push_back(table);
  }
  Load load(tables, options);
  return TimeSteps(fleet, load, options.steps);
}

}  // namespace embedshard::cli
