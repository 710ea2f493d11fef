#include "tests/kernels/comparison.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <string>

#include "absl/strings/str_format.h"
#include "kernels/rules/half.h"
#include "tests/kernels/device_batch.h"
#include "tests/kernels/reference.h"

namespace embedshard::kernels {
namespace {

using reference::RowGradients;
using reference::Sum;

// Counts the wrong elements of one matrix, and reports the first few.
class Mismatches {
 public:
  Mismatches(const char* name, const std::vector<float>& got, int64_t cols)
      : name_(name), got_(got), cols_(cols) {}
  ~Mismatches() {
    EXPECT_EQ(count_, 0) << "wrong elements of the " << got_.size() << " in " << name_ << first_;
  }

  Mismatches(const Mismatches&) = delete;
  Mismatches& operator=(const Mismatches&) = delete;

  void Near(int64_t i, double want, double tolerance) {
    if (!(std::abs(got_[i] - want) <= tolerance)) Note(i, want, tolerance);
  }

  void Same(int64_t i, float want) {
    if (BitsOf(got_[i]) != BitsOf(want)) Note(i, want, 0);
  }

  // Rounding to nearest keeps order, so the result lies between the rounded ends of the range.
  void Rounded(int64_t i, const Sum& want, DType dtype) {
    const double tolerance = want.Tolerance();
    if (!(got_[i] >= RoundTo(dtype, static_cast<float>(want.value() - tolerance)) &&
          got_[i] <= RoundTo(dtype, static_cast<float>(want.value() + tolerance)))) {
      Note(i, want.value(), tolerance);
    }
  }

 private:
  void Note(int64_t i, double want, double tolerance) {
    if (++count_ > 6) return;
    absl::StrAppendFormat(&first_, "\n  [%d, %d] is %.9g, want %.9g within %.3g", i / cols_,
                          i % cols_, got_[i], want, tolerance);
  }

  const char* name_;
  const std::vector<float>& got_;
  int64_t cols_;
  int64_t count_ = 0;
  std::string first_;
};

void CheckRounded(const char* name, const std::vector<float>& got, const std::vector<Sum>& want,
                  int64_t cols, DType dtype) {
  Mismatches mismatches(name, got, cols);
  for (int64_t i = 0; i < std::ssize(want); ++i) mismatches.Rounded(i, want[i], dtype);
}

void CheckSums(const HostTable& table, const std::vector<float>& got, const RowGradients& want) {
  constexpr uint32_t kPoison = ~0U;
  const float poison = LoadElement(&kPoison, table.sum_dtype, 0);
  Mismatches mismatches("the summed gradients", got, table.dim);
  for (int64_t row = 0; row < table.rows; ++row) {
    const auto sums = want.find(row);
    for (int64_t c = 0; c < table.dim; ++c) {
      if (sums == want.end()) {
        mismatches.Same(row * table.dim + c, poison);
      } else {
        mismatches.Rounded(row * table.dim + c, sums->second[c], table.sum_dtype);
      }
    }
  }
}

// Stochastic rounding goes to either neighbour.
double Spacing(DType dtype, double value) {
  if (dtype == DType::kFloat16) return std::max(std::abs(value) * 0x1p-10, 0x1p-24);
  return dtype == DType::kBFloat16 ? std::abs(value) * 0x1p-7 : 0;
}

// A step gets 1e-5, absolute and relative, for its own float32 arithmetic, which includes a sum of
// up to 4096 squares. To that comes the effect of the error e that the summed gradient g may have.
// With squares that start above a half, a weight moves by less than 4 lr e, and the state by less
// than 2 (|g| + 1) e.
void CheckStep(const HostTable& table, const TableValues& got, const RowGradients& gradients) {
  const TableValues& before = table.values;
  const int64_t width = StateShapeOf(table.optimizer.kind, table.dim).width;
  Mismatches weights("the weights", got.weights, table.dim);
  Mismatches state("the state", got.state, width);
  Mismatches second("the second state", got.second_state, width);
  for (int64_t row = 0; row < table.rows; ++row) {
    const auto gradient = gradients.find(row);
    if (gradient == gradients.end()) {
      for (int64_t i = row * table.dim; i < (row + 1) * table.dim; ++i) {
        weights.Same(i, before.weights[i]);
      }
      for (int64_t i = row * width; i < (row + 1) * width; ++i) {
        state.Same(i, before.state[i]);
        if (!before.second_state.empty()) second.Same(i, before.second_state[i]);
      }
      continue;
    }
    double error = 0;
    double largest = 0;
    for (const Sum& sum : gradient->second) {
      error = std::max(error, sum.Tolerance() * table.step.gradient_scale);
      largest = std::max(largest, std::abs(sum.value()) * table.step.gradient_scale);
    }
    const auto check = [row](Mismatches& mismatches, const std::vector<double>& want, double slack,
                             DType dtype) {
      for (int64_t c = 0; c < std::ssize(want); ++c) {
        const double tolerance = 1e-5 * (1 + std::abs(want[c])) + slack;
        mismatches.Near(row * std::ssize(want) + c, want[c],
                        tolerance + Spacing(dtype, std::abs(want[c]) + tolerance));
      }
    };
    const reference::Row want = reference::Step(table, before, row, gradient->second);
    check(weights, want.weights, 4 * table.step.lr * error, table.dtype);
    check(state, want.state, 2 * (largest + 1) * error, DType::kFloat32);
    check(second, want.second_state, 2 * (largest + 1) * error, DType::kFloat32);
  }
}

// All sums but some of the unweighted, so that null results are among the others.
std::vector<bool> WantedIdWeightGradients(const Scenario& scenario) {
  std::vector<bool> wanted;
  wanted.reserve(scenario.features.size());
  for (const HostFeature& feature : scenario.features) {
    wanted.push_back(feature.pooling == Pooling::kSum &&
                     (!feature.id_weights.empty() || wanted.size() % 2 == 0));
  }
  return wanted;
}

}  // namespace

void ExpectMatchesReference(Backend& backend, const Scenario& scenario, Plan* plan) {
  if (testing::Test::HasFailure()) return;
  DeviceBatch device(backend, scenario);
  const std::vector<bool> wanted = WantedIdWeightGradients(scenario);
  const DeviceBatch::Results outputs = device.Lookup();
  const DeviceBatch::Results dots = device.IdWeightGradients(wanted);
  for (int64_t f = 0; f < std::ssize(scenario.features); ++f) {
    const HostFeature& feature = scenario.features[f];
    const HostTable& table = scenario.tables[feature.table];
    SCOPED_TRACE(absl::StrFormat("feature %d: %s", f, Describe(scenario, feature)));
    const reference::Pooled want = reference::Lookup(table, feature);
    CheckRounded("the output", outputs[f], want.output, table.dim, feature.output_dtype);
    EXPECT_EQ(device.ReadArgmax(f), want.argmax);
    if (wanted[f]) {
      CheckRounded("the id weights' gradients", dots[f],
                   reference::IdWeightGradients(table, feature), 1, DType::kFloat32);
    }
    if (testing::Test::HasFailure()) return;
  }

  const std::unique_ptr<Plan> own_plan = backend.NewPlan();
  if (plan == nullptr) plan = own_plan.get();
  device.MakePlan(*plan);
  const DeviceBatch::Results sums = device.SumGradients(*plan);
  device.Apply(*plan);
  for (int32_t t = 0; t < std::ssize(scenario.tables) && !testing::Test::HasFailure(); ++t) {
    const HostTable& table = scenario.tables[t];
    std::string trace = absl::StrFormat("table %d of %d", t, scenario.tables.size());
    for (const HostFeature& feature : scenario.features) {
      if (feature.table == t) trace += "\n  " + Describe(scenario, feature);
    }
    SCOPED_TRACE(trace);
    const RowGradients gradients = reference::SumGradients(scenario, t);
    CheckSums(table, sums[t], gradients);
    CheckStep(table, device.ReadTable(t), gradients);
    EXPECT_EQ(device.RowsUpdated(t), gradients.size());
  }
}

std::vector<float> AllResults(Backend& backend, const Scenario& scenario) {
  std::vector<float> all;
  const auto append = [&](const DeviceBatch::Results& results) {
    for (const std::vector<float>& part : results) all.insert(all.end(), part.begin(), part.end());
  };
  DeviceBatch device(backend, scenario);
  append(device.Lookup());
  append(device.IdWeightGradients(WantedIdWeightGradients(scenario)));
  const std::unique_ptr<Plan> plan = backend.NewPlan();
  device.MakePlan(*plan);
  append(device.SumGradients(*plan));
  device.Apply(*plan);
  for (int64_t t = 0; t < std::ssize(scenario.tables); ++t) {
    const TableValues table = device.ReadTable(t);
    append({table.weights, table.state, table.second_state});
  }
  return all;
}

testing::AssertionResult SameBits(const std::vector<float>& got, const std::vector<float>& want) {
  if (got.size() != want.size()) {
    return testing::AssertionFailure() << "got " << got.size() << " values, want " << want.size();
  }
  const auto [left, right] =
      std::ranges::mismatch(got, want, [](float a, float b) { return BitsOf(a) == BitsOf(b); });
  if (left == got.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << absl::StrFormat(
             "value %d of %d is %.9g, want %.9g", left - got.begin(), got.size(), *left, *right);
}

testing::AssertionResult Near(const std::vector<float>& got, const std::vector<double>& want) {
  const auto near = [](double a, double b) { return std::abs(a - b) <= 1e-6 * (1 + std::abs(b)); };
  if (std::ranges::equal(got, want, near)) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "got " << testing::PrintToString(got) << ", want " << testing::PrintToString(want);
}

}  // namespace embedshard::kernels
