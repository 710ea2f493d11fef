// The fixture of tests that run on each device and each way of spreading a table.
#pragma once

#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "embedshard/client/fleet.h"
#include "kernels/backend.h"
#include "tests/harness/local_fleet.h"
#include "tests/harness/status_matchers.h"

namespace embedshard {

using harness::LocalFleet;
using harness::ValueOf;
using Ids = std::vector<int64_t>;
using Floats = std::vector<float>;

inline Ids Iota(int64_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

inline MatrixView ViewOf(Floats& values, int64_t cols) {
  return {values.data(), DType::kFloat32, std::ssize(values) / cols, cols};
}
inline ConstMatrixView ViewOf(const Floats& values, int64_t cols) {
  return {values.data(), DType::kFloat32, std::ssize(values) / cols, cols};
}

// These end the test on a failure.
Floats LookUp(const Table& table, const Input& input);
Floats WeightsOf(const Table& table, const Ids& ids);
Floats AccumulatorsOf(const Table& table, const Ids& ids);  // Of row-wise Adagrad.

struct Arrangement {
  bool cuda = false;
  int shards = 1;
  Sharding sharding = Sharding::kRows;
};

std::string NameOfArrangement(const testing::TestParamInfo<Arrangement>& info);

// On both devices: one shard, rows over three, and whole tables on two.
std::vector<Arrangement> TypicalArrangements();

class FleetTest : public testing::TestWithParam<Arrangement> {
 protected:
  void SetUp() override;

  LocalFleet& servers() { return *servers_; }
  const Fleet& fleet() const { return *fleet_; }

  // The first connection shares no memory.
  void Reconnect(const FleetOptions& options) { fleet_ = servers_->Connect(options); }

  // Creates a table with the arrangement's sharding.
  Table Create(TableDefinition definition) const;

 private:
  LocalFleet* servers_ = nullptr;
  std::optional<Fleet> fleet_;
};

}  // namespace embedshard
