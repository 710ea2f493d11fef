#include "tests/kernels/scenario.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <utility>

#include "absl/strings/str_format.h"
#include "gtest/gtest.h"

namespace embedshard::kernels {
namespace {

constexpr std::array kDTypeNames = {"float32", "float16", "bfloat16"};
constexpr std::array kPoolingNames = {"none", "sum", "mean", "max"};
constexpr std::array kOptimizerNames = {"row-wise Adagrad", "Adagrad", "SGD", "Adam", "FTRL"};

template <typename Names, typename Enum>
const char* NameOf(const Names& names, Enum value) {
  return names.at(static_cast<size_t>(value));
}

}  // namespace

std::string Describe(const HostTable& table) {
  return absl::StrFormat("%d x %d %s, %s, padding row %d", table.rows, table.dim,
                         NameOf(kDTypeNames, table.dtype),
                         NameOf(kOptimizerNames, table.optimizer.kind), table.padding_row);
}

std::string Describe(const Scenario& scenario, const HostFeature& feature) {
  return absl::StrFormat(
      "%s of %d int%d ids into %d outputs%s%s%s%s; output %s, layout %d; gradient %s, layout %d; "
      "table %d (%s)",
      NameOf(kPoolingNames, feature.pooling), feature.ids.size(), feature.wide_ids ? 64 : 32,
      feature.outputs(), feature.id_weights.empty() ? "" : ", id_weights",
      feature.mean_counts.empty() ? "" : ", mean_counts",
      feature.row_frequencies.empty() ? "" : ", row_frequencies",
      feature.states_lengths ? "" : ", default lengths", NameOf(kDTypeNames, feature.output_dtype),
      static_cast<int>(feature.output_layout), NameOf(kDTypeNames, feature.gradient_dtype),
      static_cast<int>(feature.gradient_layout), feature.table,
      Describe(scenario.tables[feature.table]));
}

Generator::Generator(uint64_t seed)
    : seed_(seed + static_cast<uint64_t>(GTEST_FLAG_GET(random_seed))),
      failed_before_(testing::Test::HasFailure()),
      engine_(seed_) {}

Generator::~Generator() {
  if (std::uncaught_exceptions() > 0 || (testing::Test::HasFailure() && !failed_before_)) {
    std::cout << "The first failure came with seed " << seed_ << ".\n";
  }
}

// The standard's distributions differ between libraries, and a seed must mean the same on all.
int64_t Generator::Between(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(engine_() % (static_cast<uint64_t>(high - low) + 1));
}

double Generator::Unit() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }

std::vector<float> Generator::Values(int64_t count, DType dtype) {
  std::vector<float> values(count);
  for (float& value : values) {
    value = coarse_ ? static_cast<float>(Between(-16, 16)) / 16
                    : RoundTo(dtype, static_cast<float>(2 * Unit() - 1));
  }
  return values;
}

std::vector<int64_t> Generator::DrawIds(int64_t count, int64_t rows, Ids kind) {
  const int64_t hottest = Between(0, rows - 1);
  std::vector<int64_t> ids(count, hottest);
  for (int64_t& id : ids) {
    if (kind == Ids::kUniform) id = Between(0, rows - 1);
    if (kind == Ids::kSkewed) {
      // Rank r comes up in proportion to 1 / r. The ranks are scattered over the table.
      const auto rank = static_cast<uint64_t>(std::pow(static_cast<double>(rows), Unit())) - 1;
      id = static_cast<int64_t>((hottest + rank * 2654435761) % rows);
    }
  }
  if (kind == Ids::kUniform && count >= 8) {
    ids[Between(0, count - 1)] = 0;
    ids[Between(0, count - 1)] = rows - 1;
  }
  return ids;
}

std::vector<int64_t> Generator::DrawOffsets(int64_t id_count, Bags kind) {
  int64_t equal = kind == Bags::kEqual ? Between(2, 70) : 1;
  while (id_count % equal != 0) --equal;
  std::vector<int64_t> offsets = {0};
  while (offsets.back() < id_count) {
    int64_t length = equal;
    if (kind == Bags::kShort) length = Between(0, 4);
    if (kind == Bags::kUneven) length = OneIn(10) ? Between(0, 600) : Between(0, 12);
    offsets.push_back(std::min(offsets.back() + length, id_count));
  }
  if (kind == Bags::kShort || kind == Bags::kUneven) {
    offsets.insert(offsets.end(), Between(0, 3), id_count);
  }
  return offsets;
}

HostTable Generator::Table(int64_t rows, int64_t dim, DType dtype, const Optimizer& optimizer) {
  HostTable table{.rows = rows, .dim = dim, .dtype = dtype, .optimizer = optimizer};
  table.step.lr = 0.1F;
  table.key = engine_();
  table.values.weights = Values(rows * dim, dtype);
  // Squares start near 1. From 0, a step would amplify the rounding of a gradient near 0.
  const StateShape shape = StateShapeOf(optimizer.kind, dim);
  std::vector<float> squares(rows * shape.width);
  for (float& square : squares) square = static_cast<float>(0.5 + Unit());
  if (optimizer.kind == Optimizer::Kind::kAdam) {
    table.values.state = Values(rows * dim, DType::kFloat32);
    table.values.second_state = std::move(squares);
  } else {
    table.values.state = std::move(squares);
    if (shape.arrays == 2) table.values.second_state = Values(rows * dim, DType::kFloat32);
  }
  return table;
}

HostFeature& Generator::AddFeature(Scenario& scenario, int32_t table, Pooling pooling,
                                   std::vector<int64_t> ids, std::vector<int64_t> offsets) {
  const HostTable& of = scenario.tables[table];
  HostFeature feature{.table = table, .pooling = pooling, .ids = std::move(ids)};
  if (pooling != Pooling::kNone) feature.offsets = std::move(offsets);
  feature.output_dtype = feature.gradient_dtype = of.dtype;
  feature.gradient = Values(feature.outputs() * of.dim, of.dtype);
  return scenario.features.emplace_back(std::move(feature));
}

Optimizer Generator::AnyOptimizer() {
  using Kind = Optimizer::Kind;
  // Every field is set, since a kind must ignore those that it does not name.
  return {.kind = Pick(std::array{Kind::kRowwiseAdagrad, Kind::kRowwiseAdagrad, Kind::kAdagrad,
                                  Kind::kSgd, Kind::kAdam, Kind::kFtrl}),
          .lr = 7,  // The step's rate is the one that counts.
          .eps = Pick(std::array{1e-8F, 0.1F}),
          .weight_decay = 0.25F,
          .weight_decay_mode = static_cast<Optimizer::Decay>(Between(0, 2)),
          .max_norm = Pick(std::array{0.0F, 0.0F, 1.0F, 4.0F}),
          .beta1 = Pick(std::array{0.9F, 0.5F}),
          .beta2 = Pick(std::array{0.999F, 0.9F}),
          .l1 = Pick(std::array{0.0F, 0.5F}),
          .l2 = Pick(std::array{0.0F, 2.0F}),
          .beta = Pick(std::array{0.0F, 1.0F})};
}

HostTable Generator::AnyTable(int64_t rows, int64_t dim) {
  const DType dtype = Pick(kDTypes);
  HostTable table = Table(rows, dim, dtype, AnyOptimizer());
  if (OneIn(3)) table.padding_row = Between(0, rows - 1);
  table.step = {.lr = Pick(std::array{0.0F, 0.03F, 0.1F, 0.1F, 0.5F}),
                .number = Between(1, 50),
                .gradient_scale = Pick(std::array{1.0F, 1.0F, 0.3F, 2.0F})};
  table.placement.partitions = static_cast<int32_t>(Between(1, 3));
  table.partition = static_cast<int32_t>(Between(0, table.placement.partitions - 1));
  table.sum_dtype = OneIn(2) ? DType::kFloat32 : Pick(kDTypes);
  table.sum_layout = static_cast<Layout>(Between(0, static_cast<int>(Layout::kRowsReversed)));
  return table;
}

HostFeature& Generator::AddAnyFeature(Scenario& scenario, int32_t table, int64_t id_count) {
  const HostTable& of = scenario.tables[table];
  std::vector<int64_t> ids = DrawIds(
      id_count, of.rows, OneIn(8) ? Ids::kOneRow : Pick(std::array{Ids::kUniform, Ids::kSkewed}));
  if (of.padding_row != kNoPadding) {
    for (int64_t& id : ids) id = OneIn(4) ? of.padding_row : id;
  }
  const Pooling pooling = Pick(kPoolings);
  HostFeature& feature = AddFeature(scenario, table, pooling, std::move(ids),
                                    DrawOffsets(id_count, static_cast<Bags>(Between(0, 3))));
  if (pooling == Pooling::kSum && OneIn(2)) {
    feature.id_weights = Values(id_count, DType::kFloat32);
  }
  if (pooling == Pooling::kMean && OneIn(2)) {
    for (int64_t bag = 0; bag < feature.outputs(); ++bag) {
      const int64_t own = std::count_if(feature.ids.begin() + feature.offsets[bag],
                                        feature.ids.begin() + feature.offsets[bag + 1],
                                        [&](int64_t id) { return id != of.padding_row; });
      feature.mean_counts.push_back(static_cast<int32_t>(own + Between(0, 2)));
    }
  }
  if (pooling != Pooling::kMax && OneIn(4)) {
    // A row that no id names has a frequency of 0, which must not be used.
    feature.row_frequencies.resize(of.rows);
    for (const int64_t id : feature.ids) ++feature.row_frequencies[id];
  }
  feature.wide_ids = OneIn(2);
  feature.wide_offsets = OneIn(2);
  feature.states_lengths = !OneIn(3);
  if (OneIn(2)) feature.output_dtype = Pick(kDTypes);
  if (OneIn(2)) feature.gradient_dtype = Pick(kDTypes);
  for (float& value : feature.gradient) value = RoundTo(feature.gradient_dtype, value);
  const auto layout_up_to = [&](Layout last) {
    return OneIn(2) ? Layout::kContiguous : static_cast<Layout>(Between(0, static_cast<int>(last)));
  };
  feature.output_layout = layout_up_to(Layout::kRowsReversed);
  feature.gradient_layout = layout_up_to(Layout::kReversed);
  return feature;
}

Scenario Generator::AnyScenario(int32_t tables, int32_t features, int64_t most_dim,
                                int64_t most_ids) {
  // As likely to be small as large, and never 0.
  const auto up_to = [&](int64_t most) {
    return static_cast<int64_t>(std::pow(static_cast<double>(most + 1), Unit()));
  };
  Scenario scenario;
  for (int32_t t = 0; t < tables; ++t) {
    const int64_t dim = OneIn(2) ? up_to(most_dim) : (up_to(most_dim) + 7) / 8 * 8;
    scenario.tables.push_back(AnyTable(up_to(most_ids), dim));
  }
  for (int32_t f = 0; f < features; ++f) {
    const auto table = static_cast<int32_t>(Between(0, tables - 1));
    const int64_t ids = OneIn(2) ? up_to(most_ids) : Between(0, most_ids);
    AddAnyFeature(scenario, table, OneIn(10) ? 0 : ids);
  }
  return scenario;
}

}  // namespace embedshard::kernels
