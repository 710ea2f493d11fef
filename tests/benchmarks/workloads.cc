#include "tests/benchmarks/workloads.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/rules/random.h"

namespace embedshard::benchmarks {
namespace {

constexpr int64_t kScatter = 2654435761;  // A prime that spreads the hot ranks over the table.

// MLPerf's DLRM-DCNv2 on Criteo 1TB, each table capped at 10 million rows.
std::vector<TableShape> CriteoTables(bool multi_hot) {
  constexpr std::array kRows{40000000, 39060,    17295,    7424,     20265,  3,     7122, 1543, 63,
                             40000000, 3067956,  405282,   10,       2209,   11938, 155,  4,    976,
                             14,       40000000, 40000000, 40000000, 590152, 12973, 108,  36};
  constexpr std::array kBags{3, 2, 1, 2, 6, 1, 1,  1,   1,  7,  3, 8, 1,
                             6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1};
  std::vector<TableShape> tables;
  tables.reserve(kRows.size());
  for (size_t t = 0; t < kRows.size(); ++t) {
    tables.push_back({std::min(kRows[t], 10'000'000), 128, multi_hot ? kBags[t] : 1, 1.05});
  }
  return tables;
}

}  // namespace

std::vector<Workload> AllWorkloads() {
  using enum Pooling;
  using Tables = std::vector<TableShape>;
  constexpr DType kFloat = DType::kFloat32;
  std::vector<Workload> all = {
      {"sequence", {{100'000, 64, 100}}, 2048, kNone, kFloat, {{37, 209, 9.9}}},
      {"mortgage", {{1 << 22, 64, 45, 1.05, 20'000}}, 100'000, kMean, kFloat, {{83, 678, 182}}},
      {"group55", Tables(55, {100'000, 64, 1, 1.05}), 512, kNone, kFloat, {{13.5, 123, 1.4}}},
      {"tbe", Tables(32, {100'000, 128, 20}), 512, kSum, kFloat, {{74, 334, 14.5}}},
      {"criteo-1hot", CriteoTables(false), 8192, kSum, kFloat, {{69, 244, 8.5}}},
      {"dlrm-v2", CriteoTables(true), 8192, kSum, kFloat, {{164, 814, 70}}},
      {"dlrm-v2-half", CriteoTables(true), 8192, kSum, DType::kFloat16, {{116, 824, 70}}},
      {"uniform", Tables(8, {4'000'000, 128, 20}), 16384, kSum, kFloat, {{489, 2119, 105}}},
      {"hot-row", {{1'000'000, 128, 16, 0, 1}}, 65536, kSum, kFloat, {{37, 222, 42}}},
  };
  // One shape at many dims, and with uneven bags, to show that no path is far slower than the rest.
  for (const int dim : {8, 16, 17, 100, 128, 512, 2048}) {
    all.push_back({"dim-" + std::to_string(dim), Tables(8, {250'000, dim, 20, 1.05}), 8192});
  }
  all.push_back({.name = "uneven",
                 .tables = Tables(8, {250'000, 128, 20, 1.05}),
                 .batch = 8192,
                 .uneven = true});
  // A first step divides by about |g|, so these keep the divisor from 0, where rounding decides.
  Optimizer adagrad = Optimizer::Adagrad();
  Optimizer adam = Optimizer::Adam();
  adagrad.eps = adam.eps = 1e-3F;
  for (const auto& [name, optimizer] : {std::pair{"adagrad", adagrad}, {"adam", adam}}) {
    all.push_back({.name = name,
                   .tables = Tables(8, {250'000, 128, 20, 1.05}),
                   .batch = 8192,
                   .optimizer = optimizer});
  }
  return all;
}

std::vector<int64_t> DrawIds(const Workload& workload, int table, int step) {
  const TableShape& shape = workload.tables[table];
  const int64_t n = shape.distinct != 0 ? shape.distinct : shape.rows;
  const double power = 1 - shape.skew;
  const double range = std::pow(static_cast<double>(n + 1), power) - 1;
  uint64_t counter =
      workload.seed << 48 | static_cast<uint64_t>(step) << 40 | static_cast<uint64_t>(table) << 32;
  std::vector<int64_t> ids(workload.batch * shape.bag);
  for (int64_t& id : ids) {
    const double u = static_cast<double>(kernels::Mix(counter++) >> 11) * 0x1p-53;
    const auto rank = static_cast<int64_t>(std::pow(range * u + 1, 1 / power)) - 1;
    id = std::clamp<int64_t>(rank, 0, n - 1) * kScatter % shape.rows;
  }
  return ids;
}

std::vector<int64_t> BagOffsets(const Workload& workload, int table) {
  // Uneven: the kth longest bag has a share of k^-1.5. So one bag has 39% of the ids, and most
  // have one or none.
  std::vector<double> shares(workload.batch, 1);
  for (int64_t k = 0; workload.uneven && k < workload.batch; ++k) {
    shares[(k + table) * kScatter % workload.batch] = std::pow(static_cast<double>(k + 1), -1.5);
  }
  std::partial_sum(shares.begin(), shares.end(), shares.begin());
  const auto ids = static_cast<double>(workload.batch * workload.tables[table].bag);
  std::vector<int64_t> offsets = {0};
  for (const double share : shares) offsets.push_back(std::llround(share / shares.back() * ids));
  return offsets;
}

}  // namespace embedshard::benchmarks
