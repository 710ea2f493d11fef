// Runs cases.json through real servers. README.md has its format and its tolerances.

#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "table/layout.h"
#include "tests/end_to_end/fixture.h"

namespace embedshard {
namespace {

using nlohmann::json;

const json& Cases() {
  static const json kFile = json::parse(harness::ReadSharedFile("conformance/cases.json"));
  return kFile.at("cases");
}

template <typename T>
T Named(const json& name, const std::map<std::string, T>& choices) {
  return choices.at(name.get<std::string>());
}

Optimizer OptimizerOf(const json& o) {
  using enum Optimizer::Kind;
  using Decay = Optimizer::Decay;
  return {.kind = Named<Optimizer::Kind>(o.at("kind"), {{"rowwise_adagrad", kRowwiseAdagrad},
                                                        {"adagrad", kAdagrad},
                                                        {"sgd", kSgd},
                                                        {"adam", kAdam}}),
          .eps = o.at("eps"),
          .initial_accumulator = o.at("initial_accumulator"),
          .weight_decay = o.at("weight_decay"),
          .weight_decay_mode = Named<Decay>(
              o.at("weight_decay_mode"),
              {{"none", Decay::kNone}, {"l2", Decay::kL2}, {"decoupled", Decay::kDecoupled}}),
          .max_norm = o.at("max_norm"),
          .beta1 = o.at("beta1"),
          .beta2 = o.at("beta2")};
}

// Owns the arrays of one feature of one step.
struct Arrays {
  explicit Arrays(const json& feature)
      : ids(feature.at("ids").get<Ids>()),
        pooling(Named<Pooling>(feature.at("pooling"), {{"none", Pooling::kNone},
                                                       {"sum", Pooling::kSum},
                                                       {"mean", Pooling::kMean},
                                                       {"max", Pooling::kMax}})),
        gradient(feature.at("output_grad").get<Floats>()),
        output(gradient.size(), NAN) {
    if (pooling != Pooling::kNone) offsets = feature.at("offsets").get<Ids>();
    if (!feature.at("id_weights").is_null()) weights = feature.at("id_weights").get<Floats>();
  }

  Ids ids;
  Pooling pooling;
  Floats gradient;
  Floats output;
  Ids offsets;
  Floats weights;
};

// The weights, then each array of optimizer state, under the name of its expected value.
using State = std::map<std::string, Floats>;

State StateOf(const Table& table, int64_t count) {
  const TableDefinition& d = table.definition();
  const StateShape shape = StateShapeOf(d.optimizer.kind, d.dim);
  State state;
  const auto add = [&](const char* name, int64_t width) {
    return ViewOf(state[name] = Floats(count * width, NAN), width);
  };
  Rows rows{.weights = add("expected_weights", d.dim)};
  if (shape.arrays == 1) rows.accumulator = add("expected_accumulator", shape.width);
  if (shape.arrays == 2) {
    rows.exp_avg = add("expected_exp_avg", shape.width);
    rows.exp_avg_sq = add("expected_exp_avg_sq", shape.width);
  }
  EXPECT_OK(table.Read(Iota(count), rows));
  return state;
}

enum class Way : uint8_t {
  kPooled,   // Shards pool what they can, and the update is given the ids again.
  kByRows,   // The client pools everything, and the update is given what the lookup saved.
  kAsNeeded  // By rows only for the gradients of weights, and with what the lookup saved.
};

class ConformanceTest : public FleetTest {
 protected:
  void RunAll(Way way) {
    ASSERT_EQ(Cases().size(), 51);
    for (const json& one : Cases()) {
      SCOPED_TRACE(one.at("name").get<std::string>());
      atol_ = one.at("atol");
      rtol_ = one.at("rtol");
      RunCase(one, way);
    }
  }

  // Adds a feature to every request, which makes it too large to travel in one call.
  void AddBallast() {
    ballast_ = ValueOf(fleet().CreateTable(
        {.name = "ballast", .rows = 4096, .dim = 64, .sharding = Sharding::kRows}));
  }

  std::function<void(TableDefinition&)> change_ = [](TableDefinition&) {};

 private:
  void ExpectClose(const Floats& got, const json& parent, const std::string& key) const {
    const auto want = parent.at(key).get<std::vector<double>>();
    ASSERT_EQ(got.size(), want.size()) << key;
    for (size_t i = 0; i < got.size(); ++i) {
      ASSERT_NEAR(got[i], want[i], atol_ + rtol_ * std::abs(want[i])) << key << "[" << i << "]";
    }
  }

  void RunCase(const json& one, Way way) {
    std::vector<Table> tables;
    std::vector<State> before;
    for (const json& t : one.at("tables")) {
      TableDefinition d{.name = absl::StrCat("t", tables.size()),
                        .rows = t.at("rows"),
                        .dim = t.at("dim"),
                        .optimizer = OptimizerOf(t.at("optimizer"))};
      if (!t.at("padding_id").is_null()) d.padding_id = t.at("padding_id").get<int64_t>();
      const int64_t rows = d.rows;
      change_(d);
      const Table& table = tables.emplace_back(Create(d));
      const auto weights = t.at("weights").get<Floats>();
      ASSERT_OK(table.Write(Iota(rows), {.weights = ViewOf(weights, d.dim)}));
      before.push_back(StateOf(table, rows));
    }
    for (const json& step : one.at("steps")) RunStep(step, tables, way);

    std::map<std::string, Ids> steps;
    for (const TableStatus& t : ValueOf(fleet().ListTables())) steps[t.definition.name] = t.steps;
    for (size_t i = 0; i < tables.size(); ++i) {
      const json& t = one.at("tables").at(i);
      CheckTable(t, before[i], StateOf(tables[i], t.at("rows")));
      EXPECT_THAT(steps.at(tables[i].name()),
                  testing::Each(t.at("expected_update_count").get<int64_t>()));
      ASSERT_OK(fleet().DropTable(tables[i].name()));
    }
  }

  void CheckTable(const json& table, const State& before, const State& after) const {
    for (const auto& [key, values] : after) {
      ExpectClose(values, table, key);
      const size_t width = values.size() / table.at("rows").get<size_t>();
      for (const int64_t row : table.at("untouched_rows").get<Ids>()) {
        EXPECT_EQ(std::memcmp(static_cast<const void*>(&values[row * width]),
                              static_cast<const void*>(&before.at(key)[row * width]),
                              width * sizeof(float)),
                  0)
            << key << " changed in untouched row " << row;
      }
    }
  }

  void RunStep(const json& step, const std::vector<Table>& tables, Way way) {
    const json& listed = step.at("features");
    std::vector<Arrays> arrays(listed.begin(), listed.end());
    std::vector<Feature> features;
    std::vector<MatrixView> outputs;
    std::vector<ConstMatrixView> gradients;
    UpdateOptions options;
    for (size_t i = 0; i < arrays.size(); ++i) {
      Arrays& a = arrays[i];
      const size_t index = listed[i].at("table");
      const Table& table = tables.at(index);
      const bool by_rows = way == Way::kByRows ||
                           (way == Way::kAsNeeded && listed[i].contains("expected_id_weight_grad"));
      features.push_back({table,
                          {a.ids, a.offsets, a.pooling, a.weights,
                           listed[i].at("scale_grad_by_freq").get<bool>(), by_rows}});
      outputs.push_back(ViewOf(a.output, table.definition().dim));
      gradients.push_back(ViewOf(a.gradient, table.definition().dim));
      options.lr[table.name()] = step.at("learning_rates").at(index).get<float>();
    }

    if (ballast_) {
      features.push_back({*ballast_, {.ids = ballast_ids_, .by_rows = false}});
      outputs.push_back(ViewOf(ballast_values_, 64));
      gradients.push_back(outputs.back());
    }

    std::vector<SavedFeature> saved;
    ASSERT_OK(fleet().Lookup(features, outputs, &saved));
    ASSERT_OK(way == Way::kPooled ? fleet().Update(features, gradients, options)
                                  : fleet().Update(saved, gradients, options));
    for (size_t i = 0; i < arrays.size(); ++i) {
      ExpectClose(arrays[i].output, listed[i], "expected_output");
      if (way == Way::kPooled || !listed[i].contains("expected_id_weight_grad")) continue;
      // After the update, to show that they come from the rows as they were at the lookup.
      Floats result(arrays[i].ids.size(), NAN);
      ASSERT_OK(fleet().PerSampleWeightGradients(saved[i], gradients[i], result));
      ExpectClose(result, listed[i], "expected_id_weight_grad");
    }
  }

  std::optional<Table> ballast_;
  const Ids ballast_ids_ = Iota(2100);
  Floats ballast_values_ = Floats(ballast_ids_.size() * 64);
  double atol_ = 0;
  double rtol_ = 0;
};

TEST_P(ConformanceTest, AllCasesPass) { RunAll(Way::kAsNeeded); }
TEST_P(ConformanceTest, AllCasesPassWithUpdatesThatCarryTheirIds) { RunAll(Way::kPooled); }
TEST_P(ConformanceTest, AllCasesPassByRows) { RunAll(Way::kByRows); }

class PathsTest : public ConformanceTest {};

TEST_P(PathsTest, AllCasesPassOverLanes) {
  AddBallast();
  RunAll(Way::kAsNeeded);
  EXPECT_GT(fleet().statistics().upload_seconds, 0);
  EXPECT_GT(fleet().statistics().download_seconds, 0);
}

TEST_P(PathsTest, AllCasesPassByGrpc) {
  Reconnect({.share_memory = false, .lanes = false});
  RunAll(Way::kAsNeeded);
}

TEST_P(PathsTest, AllCasesPassThroughSharedMemory) {
  Reconnect({.share_memory = true});
  AddBallast();
  RunAll(Way::kAsNeeded);
  EXPECT_GT(fleet().statistics().shared_bytes, 100 << 20);
}

TEST_P(PathsTest, AllCasesPassOnKeyedTables) {
  change_ = [](TableDefinition& d) { d.keys = Keys{4 * std::exchange(d.rows, 0) + 64}; };
  RunAll(Way::kAsNeeded);
}

TEST_P(PathsTest, AllCasesPassWithRoomForTwoRowsOnTheGpu) {
  change_ = [](TableDefinition& d) { d.gpu_budget_bytes = 2 * (BytesPerRow(d) + 32); };
  RunAll(Way::kAsNeeded);
}

INSTANTIATE_TEST_SUITE_P(Fleets, PathsTest,
                         testing::Values(Arrangement{false, 2}, Arrangement{true, 2}),
                         NameOfArrangement);

std::vector<Arrangement> AllArrangements() {
  std::vector<Arrangement> all;
  for (const bool cuda : {false, true}) {
    for (const int shards : {1, 2, 3}) {
      all.push_back({cuda, shards, Sharding::kRows});
      all.push_back({cuda, shards, Sharding::kTable});
    }
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(Fleets, ConformanceTest, testing::ValuesIn(AllArrangements()),
                         NameOfArrangement);

}  // namespace
}  // namespace embedshard
