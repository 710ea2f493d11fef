#include "tests/durability/job.h"

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>
#include <stdexcept>

namespace embedshard {
namespace {

constexpr int kIdsInAStep = 40;

void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

WriterOptions OptionsFor(const Fleet& fleet, WriterOptions options) {
  for (const TableStatus& table : ValueOf(fleet.ListTables())) {
    options.tables.push_back(ValueOf(fleet.OpenTable(table.definition.name)));
  }
  return options;
}

template <typename T>
std::string BytesOf(const std::vector<T>& values) {
  const auto* const bytes = reinterpret_cast<const char*>(values.data());
  return {bytes, bytes + values.size() * sizeof(T)};
}

}  // namespace

std::string ReadFile(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

void WriteFile(const std::string& path, const std::string& bytes) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << bytes << std::flush)) throw std::runtime_error("cannot write " + path);
}

FleetOptions Patient() { return {.retry_timeout = std::chrono::minutes(2)}; }

void RestartCleanly(LocalFleet& servers, int shard) {
  servers.process(shard).Signal(SIGTERM);
  EXPECT_EQ(servers.process(shard).Wait(), 0);
  servers.Restart(shard);
}

void CreateTables(const Fleet& fleet, Sharding sharding) {
  const std::vector<TableDefinition> tables = {
      {.name = "plain", .rows = 1001, .dim = 8, .padding_id = 3},
      {.name = "half",
       .rows = 301,
       .dim = 5,
       .optimizer = Optimizer::Adam(0.01F),
       .dtype = DType::kFloat16},
      {.name = "brain",
       .rows = 257,
       .dim = 3,
       .optimizer = Optimizer::Adagrad(),
       .dtype = DType::kBFloat16,
       .seed = 7},
      {.name = "tiny", .rows = 2, .dim = 1, .optimizer = Optimizer::Sgd()},
      {.name = "cached", .rows = 4000, .dim = 16, .gpu_budget_bytes = 32 << 10},
      {.name = "keyed", .dim = 4, .optimizer = Optimizer::Adam(), .keys = Keys{.capacity = 5000}},
      {.name = "frequent",
       .dim = 3,
       .dtype = DType::kBFloat16,
       .keys = Keys{.capacity = 48, .when_full = WhenFull::kEvictLeastFrequent, .admit_after = 2}},
      {.name = "recent",
       .dim = 2,
       .keys = Keys{.capacity = 90, .when_full = WhenFull::kEvictLeastRecent, .time_to_live = 4}}};
  for (TableDefinition table : tables) {
    table.sharding = sharding;
    Require(fleet.CreateTable(table).status());
  }
}

Job::Job(const Fleet& fleet, uint64_t id, int rank, int world_size)
    : fleet_(fleet),
      options_(OptionsFor(fleet, {.id = id, .rank = rank, .world_size = world_size})),
      writer_(ValueOf(Writer::Open(fleet, options_))) {}

void Job::Train(int first, int end) const {
  const size_t tables = options_.tables.size();
  for (int step = first; step < end; ++step) {
    std::mt19937_64 random(step * options_.world_size + options_.rank);
    std::vector<Ids> ids(tables, Ids(kIdsInAStep));
    std::vector<Floats> rows(tables);
    std::vector<Feature> features;
    std::vector<MatrixView> views;
    for (size_t i = 0; i < tables; ++i) {
      const TableDefinition& table = options_.tables[i].definition();
      for (int64_t& id : ids[i]) {
        id = static_cast<int64_t>(table.keys ? random() % 200 * 0x9E3779B97F4A7C15
                                             : random() % table.rows);
      }
      rows[i].resize(kIdsInAStep * table.dim);
      features.push_back({options_.tables[i], {ids[i]}});
      views.push_back(ViewOf(rows[i], table.dim));
    }
    std::vector<SavedFeature> saved;
    Require(fleet_.Lookup(features, views, &saved));
    for (Floats& values : rows) {
      for (float& value : values) value += static_cast<float>(random() % 1024) / 512 - 1;
    }
    const std::vector<ConstMatrixView> gradients(views.begin(), views.end());
    if (step % 3 == 2) {
      Require(writer_.Stage(saved, gradients).status());
      Require(writer_.Commit().status());
    } else {
      Require(writer_.Step(saved, gradients).status());
    }
  }
}

Snapshot SnapshotOf(const Fleet& fleet) {
  Snapshot snapshot;
  for (const TableStatus& status : ValueOf(fleet.ListTables())) {
    const TableDefinition& definition = status.definition;
    const Table table = ValueOf(fleet.OpenTable(definition.name));
    const Ids ids = definition.keys ? ValueOf(table.Ids()) : Iota(definition.rows);
    const StateShape shape = StateShapeOf(definition.optimizer.kind, definition.dim);
    Floats weights(ids.size() * definition.dim);
    std::vector<Floats> state(shape.arrays, Floats(ids.size() * shape.width));
    Rows rows{.weights = ViewOf(weights, definition.dim)};
    if (shape.arrays == 1) rows.accumulator = ViewOf(state[0], shape.width);
    if (shape.arrays == 2) {
      rows.exp_avg = ViewOf(state[0], shape.width);
      rows.exp_avg_sq = ViewOf(state[1], shape.width);
    }
    Require(table.Read(ids, rows));
    snapshot[definition.name + " step"] = std::to_string(status.steps.at(0));
    snapshot[definition.name + " ids"] = BytesOf(ids);
    snapshot[definition.name + " weights"] = BytesOf(weights);
    for (const Floats& values : state) snapshot[definition.name + " state"] += BytesOf(values);
  }
  return snapshot;
}

testing::AssertionResult Same(const Snapshot& got, const Snapshot& want) {
  if (got == want) return testing::AssertionSuccess();
  testing::AssertionResult result = testing::AssertionFailure();
  result << "got " << got.size() << " arrays, want " << want.size() << "; these differ:";
  for (const auto& [name, bytes] : want) {
    if (!got.contains(name) || got.at(name) != bytes) result << " '" << name << "'";
  }
  return result;
}

}  // namespace embedshard
