// No update may leave a row, or its state, outside the finite range of its type.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "tests/kernels/comparison.h"
#include "tests/kernels/device_batch.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

constexpr int64_t kRows = 5;
constexpr int64_t kBadRow = 2;
const std::array kOptimizers = {Optimizer::Sgd(1), Optimizer::RowwiseAdagrad(1),
                                Optimizer::Adagrad(1), Optimizer::Adam(1)};

// Every row has `copies` ids, and state that a step would change.
Scenario Healthy(const Optimizer& optimizer, DType dtype, int64_t dim, int64_t copies) {
  Generator draw(dim);
  Scenario scenario{.tables = {draw.Table(kRows, dim, dtype, optimizer)}, .features = {{}}};
  HostTable& table = scenario.tables[0];
  table.step.lr = optimizer.lr;
  const StateShape shape = StateShapeOf(optimizer.kind, dim);
  table.values.state.assign(kRows * shape.width, 0.5F);
  table.values.second_state.assign(shape.arrays > 1 ? kRows * dim : 0, 0.25F);
  HostFeature& feature = scenario.features[0];
  for (int64_t i = 0; i < kRows * copies; ++i) feature.ids.push_back(i % kRows);
  feature.gradient = draw.Values(kRows * copies * dim, DType::kFloat32);
  return scenario;
}

// Sets the last column of each of the bad row's gradients.
void SetGradients(Scenario& scenario, float value) {
  HostFeature& feature = scenario.features[0];
  for (int64_t i = kBadRow; i < std::ssize(feature.ids); i += kRows) {
    feature.gradient[(i + 1) * scenario.tables[0].dim - 1] = value;
  }
}

// The bad row of `spoilt` must keep its bits, and the others step as they do in `healthy`.
void ExpectOnlyTheBadRowStays(Backend& backend, const Scenario& healthy, const Scenario& spoilt) {
  SCOPED_TRACE(Describe(spoilt.tables[0]));
  DeviceBatch control(backend, healthy);
  control.Update();
  EXPECT_EQ(control.NonFiniteRows(0), 0U);
  DeviceBatch device(backend, spoilt);
  const TableValues before = device.ReadTable(0);
  device.Update();
  EXPECT_EQ(device.NonFiniteRows(0), 1U);
  EXPECT_EQ(device.RowsUpdated(0), uint64_t{kRows});
  for (const auto field :
       {&TableValues::weights, &TableValues::state, &TableValues::second_state}) {
    std::vector<float> want = control.ReadTable(0).*field;
    const int64_t width = std::ssize(want) / kRows;
    std::copy_n((before.*field).begin() + kBadRow * width, width, want.begin() + kBadRow * width);
    EXPECT_TRUE(SameBits(device.ReadTable(0).*field, want));
  }
}

void ExpectGradientsAreLeftOut(Backend& backend, const Scenario& healthy, float gradient) {
  Scenario spoilt = healthy;
  SetGradients(spoilt, gradient);
  ExpectOnlyTheBadRowStays(backend, healthy, spoilt);
}

TEST_P(BackendTest, ASumThatOverflowsLeavesItsRowAsItWas) {
  for (const Optimizer& optimizer : kOptimizers) {
    for (const DType dtype : kDTypes) {
      for (const int64_t dim : {1, 17, 128, 1030}) {
        ExpectGradientsAreLeftOut(backend(), Healthy(optimizer, dtype, dim, 2), 3e38F);
      }
    }
  }
}

TEST_P(BackendTest, ALargeSumThatOverflowsOnlyWhenItsPiecesAreJoinedLeavesItsRowAsItWas) {
  for (const Optimizer& optimizer : kOptimizers) {
    for (const auto& [dim, copies] : {std::pair{8, 40'000}, {17, 3000}, {128, 100}, {4096, 300}}) {
      ExpectGradientsAreLeftOut(backend(), Healthy(optimizer, DType::kFloat32, dim, copies),
                                3e38F / static_cast<float>(copies) * 1.2F);
    }
  }
}

TEST_P(BackendTest, ASquareThatOverflowsLeavesItsRowAsItWas) {
  for (const Optimizer& optimizer : kOptimizers) {
    if (optimizer.kind == Optimizer::Kind::kSgd) continue;
    ExpectGradientsAreLeftOut(backend(), Healthy(optimizer, DType::kFloat32, 64, 1), 1e25F);
  }
}

TEST_P(BackendTest, AWeightThatCouldRoundToInfinityLeavesItsRowAsItWas) {
  struct Case {
    DType dtype;
    float largest;
    float step;  // For 16 bits, less than half the distance between values.
  };
  for (const Case& each : {Case{DType::kFloat16, 65504, 1},
                           {DType::kBFloat16, 0x1.FEp127F, 0x1p110F},
                           {DType::kFloat32, 0x1.FFFFFEp127F, 0x1p110F}}) {
    for (const float sign : {1.0F, -1.0F}) {
      Scenario healthy = Healthy(Optimizer::Sgd(1), each.dtype, 64, 1);
      healthy.tables[0].values.weights[(kBadRow + 1) * 64 - 1] = sign * each.largest;
      SetGradients(healthy, 0);
      ExpectGradientsAreLeftOut(backend(), healthy, -sign * each.step);
    }
  }
}

TEST_P(BackendTest, ANormThatOverflowsDoesNotClipItsRowToZero) {
  const Scenario healthy = Healthy({.max_norm = 1}, DType::kFloat32, 64, 1);
  Scenario spoilt = healthy;
  spoilt.tables[0].values.weights[kBadRow * 64] = 1e25F;
  ExpectOnlyTheBadRowStays(backend(), healthy, spoilt);
}

TEST_P(BackendTest, ARowThatIsNotFiniteAlreadyIsLeftAndCounted) {
  for (const Optimizer& optimizer : kOptimizers) {
    const Scenario healthy = Healthy(optimizer, DType::kFloat32, 20, 2);
    for (const auto field :
         {&TableValues::weights, &TableValues::state, &TableValues::second_state}) {
      for (const float bad : {NAN, INFINITY}) {
        Scenario spoilt = healthy;
        std::vector<float>& values = spoilt.tables[0].values.*field;
        if (values.empty()) continue;
        values[kBadRow * values.size() / kRows] = bad;
        ExpectOnlyTheBadRowStays(backend(), healthy, spoilt);
      }
    }
  }
}

}  // namespace
}  // namespace embedshard::kernels
