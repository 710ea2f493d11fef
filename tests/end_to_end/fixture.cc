#include "tests/end_to_end/fixture.h"

#include <cmath>
#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace embedshard {
namespace {

void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

}  // namespace

Floats LookUp(const Table& table, const Input& input) {
  const int64_t rows = input.offsets.empty() ? input.ids.size() : input.offsets.size() - 1;
  Floats output(rows * table.definition().dim, NAN);
  Require(table.Lookup(input, ViewOf(output, table.definition().dim)));
  return output;
}

Floats WeightsOf(const Table& table, const Ids& ids) {
  Floats weights(ids.size() * table.definition().dim, NAN);
  Require(table.Read(ids, {.weights = ViewOf(weights, table.definition().dim)}));
  return weights;
}

Floats AccumulatorsOf(const Table& table, const Ids& ids) {
  Floats accumulators(ids.size(), NAN);
  Require(table.Read(ids, {.accumulator = ViewOf(accumulators, 1)}));
  return accumulators;
}

std::string NameOfArrangement(const testing::TestParamInfo<Arrangement>& info) {
  return absl::StrCat(info.param.cuda ? "Cuda" : "Cpu", info.param.shards,
                      info.param.sharding == Sharding::kRows ? "ByRows" : "ByTable");
}

std::vector<Arrangement> TypicalArrangements() {
  std::vector<Arrangement> all;
  for (const bool cuda : {false, true}) {
    all.push_back({cuda, 1, Sharding::kRows});
    all.push_back({cuda, 3, Sharding::kRows});
    all.push_back({cuda, 2, Sharding::kTable});
  }
  return all;
}

void FleetTest::SetUp() {
  if (GetParam().cuda && kernels::GpuCount() == 0) GTEST_SKIP() << "no GPU";
  servers_ = &LocalFleet::Shared(GetParam().shards, GetParam().cuda ? "cuda:0" : "cpu");
  fleet_ = servers_->Connect({.share_memory = false});
}

Table FleetTest::Create(TableDefinition definition) const {
  definition.sharding = GetParam().sharding;
  return ValueOf(fleet().CreateTable(definition));
}

}  // namespace embedshard
