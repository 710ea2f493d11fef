// A batch and its tables in host memory, and ways to draw them at random.
#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "kernels/batch.h"
#include "tests/kernels/device_arrays.h"

namespace embedshard::kernels {

inline constexpr std::array kDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr std::array kPoolings = {Pooling::kNone, Pooling::kSum, Pooling::kMean,
                                         Pooling::kMax};

// Values are row-major and exact in their type. Empty state is as Initialize would leave it.
struct TableValues {
  std::vector<float> weights;
  std::vector<float> state;
  std::vector<float> second_state;
};

struct HostTable {
  int64_t rows = 0;
  int64_t dim = 0;
  DType dtype = DType::kFloat32;
  TableValues values;
  int64_t padding_row = kNoPadding;
  Optimizer optimizer;
  TableStep step;  // Without its counters.
  uint64_t key = 0;
  Placement placement;
  int32_t partition = 0;
  DType sum_dtype = DType::kFloat32;  // Of the result of SumGradients.
  Layout sum_layout = Layout::kContiguous;
};

struct HostFeature {
  int32_t table = 0;
  Pooling pooling = Pooling::kNone;
  std::vector<int64_t> ids;
  std::vector<int64_t> offsets;
  std::vector<float> id_weights;
  std::vector<int32_t> mean_counts;
  std::vector<int32_t> row_frequencies;
  std::vector<float> gradient;

  bool wide_ids = true;
  bool wide_offsets = true;
  bool states_lengths = true;  // Otherwise BagLengths has its default.
  DType output_dtype = DType::kFloat32;
  Layout output_layout = Layout::kContiguous;
  DType gradient_dtype = DType::kFloat32;
  Layout gradient_layout = Layout::kContiguous;

  int64_t outputs() const {
    return pooling == Pooling::kNone ? std::ssize(ids) : std::ssize(offsets) - 1;
  }
};

struct Scenario {
  std::vector<HostTable> tables;
  std::vector<HostFeature> features;
};

std::string Describe(const Scenario& scenario, const HostFeature& feature);
std::string Describe(const HostTable& table);

enum class Bags : uint8_t { kOfOne, kEqual, kShort, kUneven };
enum class Ids : uint8_t { kUniform, kSkewed, kOneRow };

// Draws the pieces of a scenario. The seed is added to --gtest_random_seed, and a failure prints
// it.
class Generator {
 public:
  explicit Generator(uint64_t seed);
  ~Generator();

  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;

  // Coarse values are multiples of 1/16, whose sums are exact in any order, so that one wrong term
  // shows in a sum of any length. Fine values use every bit, so that the order of a sum shows.
  void set_coarse(bool coarse) { coarse_ = coarse; }

  int64_t Between(int64_t low, int64_t high);  // Inclusive.
  bool OneIn(int64_t n) { return Between(1, n) == 1; }
  double Unit();

  template <typename List>
  auto Pick(const List& list) {
    return list[Between(0, std::ssize(list) - 1)];
  }

  std::vector<float> Values(int64_t count, DType dtype);  // In [-1, 1].
  std::vector<int64_t> DrawIds(int64_t count, int64_t rows, Ids kind);
  std::vector<int64_t> DrawOffsets(int64_t id_count, Bags kind);

  // The plain case: row-wise Adagrad by default, and no option.
  HostTable Table(int64_t rows, int64_t dim, DType dtype = DType::kFloat32,
                  const Optimizer& optimizer = {});
  // Adds a plain feature, whose output and gradient have the table's type.
  HostFeature& AddFeature(Scenario& scenario, int32_t table, Pooling pooling,
                          std::vector<int64_t> ids, std::vector<int64_t> offsets);

  // These draw every option too.
  Optimizer AnyOptimizer();
  HostTable AnyTable(int64_t rows, int64_t dim);
  HostFeature& AddAnyFeature(Scenario& scenario, int32_t table, int64_t id_count);
  // Up to `most_ids` ids a feature. Features come in any order, and some tables have none.
  Scenario AnyScenario(int32_t tables, int32_t features, int64_t most_dim, int64_t most_ids);

 private:
  uint64_t seed_;
  bool failed_before_;
  std::mt19937_64 engine_;
  bool coarse_ = false;
};

}  // namespace embedshard::kernels
