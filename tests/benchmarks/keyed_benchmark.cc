// Times a shard's lookup and update on full keyed tables and on indexed ones, compares their
// results, and measures the keyed tables' memory.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/engine/shard.h"
#include "tests/benchmarks/workloads.h"
#include "tests/keyed/op_memory.h"

ABSL_FLAG(std::string, device, "auto", "auto, cpu or cuda:N.");
ABSL_FLAG(int, repeats, 32, "Timed steps for each median.");
ABSL_FLAG(int, shrink, 1, "Divides the rows and the batches, for a small machine.");

namespace embedshard::benchmarks {
namespace {

using server::LookupOp;
using server::Shard;
using server::Timing;
using server::UpdateOp;
using Tables = std::vector<std::shared_ptr<server::TablePartition>>;

constexpr int kIdSets = 4;
constexpr int64_t kFillIds = 1 << 16;
// Sums in another order differ by about 1e-7 of their size at each step.
constexpr double kTolerance = 1e-4;

struct Case {
  Workload workload;
  Optimizer optimizer;
};

std::vector<Case> Cases(int shrink) {
  const std::vector<Workload> all = AllWorkloads();
  // The shape of the benchmark that NVIDIA publishes for DynamicEmb.
  const Workload dynamic{"dynamicemb", std::vector<TableShape>(10, {1'600'000, 128, 1, 1.05}),
                         104'857, Pooling::kNone};
  std::vector<Case> cases = {
      {dynamic, Optimizer::Sgd()},
      {*std::ranges::find(all, "dlrm-v2", &Workload::name), Optimizer::RowwiseAdagrad()}};
  for (Case& one : cases) {
    one.workload.batch = std::max<int64_t>(one.workload.batch / shrink, 1);
    for (TableShape& shape : one.workload.tables) {
      shape.rows = std::max<int64_t>(shape.rows / shrink, 1);
    }
  }
  return cases;
}

// Gives rows to the ids [first, end), with their initial values.
absl::Status Fill(Shard& shard, const std::shared_ptr<server::TablePartition>& table, int64_t first,
                  int64_t end) {
  for (; first < end; first += kFillIds) {
    std::vector<int64_t> ids(std::min(kFillIds, end - first));
    std::iota(ids.begin(), ids.end(), first);
    server::RowsOp op;
    op.tables = {table};
    ES_ASSIGN_OR_RETURN(op.features.emplace_back().ids, Upload(shard, ids, op));
    Timing timing;
    ES_RETURN_IF_ERROR(shard.Write(op, timing));
  }
  return absl::OkStatus();
}

// Both kinds have the same ids, and so the same values. An index hashes all ids alike.
absl::StatusOr<Tables> CreateTables(Shard& shard, const Case& one, bool keyed) {
  Tables tables;
  for (const TableShape& shape : one.workload.tables) {
    TableDefinition definition{.name = absl::StrCat("t", tables.size()),
                               .rows = keyed ? 0 : shape.rows,
                               .dim = shape.dim,
                               .optimizer = one.optimizer};
    if (keyed) definition.keys = {shape.rows, WhenFull::kEvictLeastRecent};
    Timing timing;
    ES_ASSIGN_OR_RETURN(const auto held, shard.Create(definition, 1, timing));
    tables.push_back(held->first());
    if (keyed) ES_RETURN_IF_ERROR(Fill(shard, tables.back(), 0, shape.rows));
  }
  return tables;
}

struct Step {
  LookupOp lookup;
  UpdateOp update;
};

// `shift` is added to every id.
absl::StatusOr<Step> NewStep(Shard& shard, const Case& one, const Tables& tables, int id_set,
                             int64_t shift = 0) {
  Step step;
  auto& [lookup, update] = step;
  for (int t = 0; t < std::ssize(tables); ++t) {
    const TableShape& shape = one.workload.tables[t];
    const auto bag = static_cast<int32_t>(shape.bag);
    kernels::Feature feature{.table = t, .pooling = one.workload.pooling, .lengths = {bag, bag}};
    std::vector<int64_t> ids = DrawIds(one.workload, t, id_set);
    for (int64_t& id : ids) id += shift;
    ES_ASSIGN_OR_RETURN(feature.ids, Upload(shard, ids, lookup));
    ES_ASSIGN_OR_RETURN(feature.offsets, Upload(shard, BagOffsets(one.workload, t), lookup));
    lookup.features.push_back(feature);
    ES_ASSIGN_OR_RETURN(lookup.outputs.emplace_back(),
                        NewMatrix(shard, feature.outputs(), shape.dim, lookup));
    ES_ASSIGN_OR_RETURN(update.gradients.emplace_back(),
                        RandomMatrix(shard, feature.outputs(), shape.dim, id_set, update));
  }
  update.tables = lookup.tables = tables;
  update.features = lookup.features;
  update.learning_rates.assign(tables.size(), one.optimizer.lr);
  update.gradient_scales.assign(tables.size(), 1);
  return step;
}

// The update has the lookup's ticket, and sorts the ids itself. Nothing is kept for the next step.
absl::Status Take(Shard& shard, Step& step, Timing& lookup, Timing& update) {
  ES_RETURN_IF_ERROR(shard.Lookup(step.lookup, lookup));
  step.update.batch = std::move(step.lookup.batch);
  ES_RETURN_IF_ERROR(shard.Update(step.update, update));
  step.update.batch = nullptr;
  step.update.steps.clear();
  return absl::OkStatus();
}

double MedianMicroseconds(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  return (seconds[(seconds.size() - 1) / 2] + seconds[seconds.size() / 2]) / 2 * 1e6;
}

void PrintMemory(const Tables& tables, const char* when) {
  double rows = 0;
  double index = 0;
  double overhead = 0;
  for (const std::shared_ptr<server::TablePartition>& table : tables) {
    const int64_t live = table->counters().rows;
    rows += static_cast<double>(live);
    index += static_cast<double>(table->counters().index_bytes);
    overhead +=
        static_cast<double>(table->memory_bytes() - live * BytesPerRow(table->definition()));
  }
  absl::PrintF("  bytes a row %s: %.2f of index, %.2f with the spare rows\n", when, index / rows,
               overhead / rows);
}

struct Result {
  double step_microseconds = 0;
  std::vector<float> outputs;  // The first rows of each table's last lookup.
};

absl::StatusOr<Result> Measure(Shard& shard, const Case& one, bool keyed) {
  ES_ASSIGN_OR_RETURN(const Tables tables, CreateTables(shard, one, keyed));
  std::vector<Step> steps(kIdSets);
  for (int i = 0; i < kIdSets; ++i) {
    ES_ASSIGN_OR_RETURN(steps[i], NewStep(shard, one, tables, i));
  }
  std::vector<double> lookups;
  std::vector<double> updates;
  std::vector<double> wholes;
  for (int i = 0; i < kIdSets + absl::GetFlag(FLAGS_repeats); ++i) {
    Timing lookup;
    Timing update;
    ES_RETURN_IF_ERROR(Take(shard, steps[i % kIdSets], lookup, update));
    if (i < kIdSets) continue;
    lookups.push_back(lookup.kernel);
    updates.push_back(update.kernel);
    wholes.push_back(lookup.kernel + update.kernel);
  }
  Result result{MedianMicroseconds(wholes)};
  absl::PrintF("  %-8s lookup %7.1f  update %7.1f  step %7.1f\n", keyed ? "keyed" : "indexed",
               MedianMicroseconds(lookups), MedianMicroseconds(updates), result.step_microseconds);
  for (const MatrixView& output : steps[0].lookup.outputs) {
    const MatrixView first = output.Rows(0, std::min<int64_t>(output.rows, 4096));
    ES_RETURN_IF_ERROR(Download(shard, first, result.outputs));
  }

  Timing timing;
  if (keyed) {
    PrintMemory(tables, "when just full");
    ES_ASSIGN_OR_RETURN(steps[0], NewStep(shard, one, tables, 0, int64_t{1} << 62));
    ES_RETURN_IF_ERROR(Take(shard, steps[0], timing, timing));
    PrintMemory(tables, "after a step of only new ids");
  }
  for (const auto& table : tables) ES_RETURN_IF_ERROR(shard.Drop(table->name(), 0, false, timing));
  return result;
}

absl::Status Compare(Shard& shard, const Case& one) {
  absl::PrintF("%s\n", one.workload.name);
  ES_ASSIGN_OR_RETURN(const Result indexed, Measure(shard, one, /*keyed=*/false));
  ES_ASSIGN_OR_RETURN(const Result keyed, Measure(shard, one, /*keyed=*/true));
  double squares = 0;
  double difference = 0;
  for (size_t i = 0; i < indexed.outputs.size(); ++i) {
    squares += std::pow(indexed.outputs[i], 2);
    difference += std::pow(keyed.outputs[i] - indexed.outputs[i], 2);
  }
  const double error = std::sqrt(difference / squares);
  absl::PrintF("  keyed / indexed %.2f; their outputs differ by %.0e\n",
               keyed.step_microseconds / indexed.step_microseconds, error);
  std::fflush(stdout);
  return error <= kTolerance ? absl::OkStatus() : absl::InternalError("the outputs differ");
}

absl::Status Run() {
  if (absl::GetFlag(FLAGS_repeats) < 1 || absl::GetFlag(FLAGS_shrink) < 1) {
    return absl::InvalidArgumentError("--repeats and --shrink must be at least 1");
  }
  ES_ASSIGN_OR_RETURN(auto backend, kernels::OpenBackend(absl::GetFlag(FLAGS_device)));
  absl::PrintF("%s (%s). Wall times in microseconds, with launches and waits.\n", backend->device(),
               backend->description());
  Shard shard({}, std::move(backend), {}, [](const absl::Status& /*failure*/) {});
  for (const Case& one : Cases(absl::GetFlag(FLAGS_shrink)))
    ES_RETURN_IF_ERROR(Compare(shard, one));
  return absl::OkStatus();
}

}  // namespace
}  // namespace embedshard::benchmarks

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "times keyed tables beside indexed ones, and compares their results");
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = embedshard::benchmarks::Run();
  if (!status.ok()) std::cerr << "keyed_benchmark: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
