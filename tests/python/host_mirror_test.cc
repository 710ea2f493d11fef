#include "client/python/host_mirror.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "tests/server/deferred_backend.h"

namespace embedshard::python {
namespace {

using ::testing::ElementsAre;
using ::testing::ElementsAreArray;

constexpr int kValues = 12;
constexpr uintptr_t kStream = 7;

class HostMirrorTest : public ::testing::Test {
 protected:
  // The caller's stream has yet to fill its array with 0, 1, 2, ...
  HostMirrorTest() {
    backend_.run_stream = [this](uintptr_t stream) {
      EXPECT_EQ(stream, kStream);
      std::iota(data_, data_ + kValues, 0.0F);
      return absl::OkStatus();
    };
    backend_.before_wait = [this] {
      ++waits_;
      return absl::OkStatus();
    };
  }

  std::vector<float> OnDevice() {
    std::vector<float> values(kValues);
    EXPECT_TRUE(backend_.Copy(data_, values.data(), sizeof(float) * kValues).ok());
    EXPECT_TRUE(backend_.Wait().ok());
    return values;
  }

  static std::vector<float> ValuesOf(const ConstMatrixView& matrix) {
    std::vector<float> values;
    for (int64_t row = 0; row < matrix.rows; ++row) {
      for (int64_t col = 0; col < matrix.cols; ++col) {
        values.push_back(static_cast<const float*>(matrix.Row(row))[col * matrix.col_stride]);
      }
    }
    return values;
  }

  HostMirror mirror_{std::make_unique<kernels::DeferredBackend>()};
  kernels::DeferredBackend& backend_ = static_cast<kernels::DeferredBackend&>(mirror_.backend());
  kernels::Buffer array_ = *backend_.Allocate(sizeof(float) * kValues, kernels::Memory::kDevice);
  float* data_ = array_.data<float>();
  int waits_ = 0;
};

TEST_F(HostMirrorTest, InputsOfAnyStridesArriveAfterTheStreamInOneWait) {
  constexpr DType kType = DType::kFloat32;
  const ConstMatrixView plain = *mirror_.Input({data_ + 1, kType, 2, 2});
  const ConstMatrixView columns = *mirror_.Input({data_ + 1, kType, 3, 2, 4});
  const ConstMatrixView transposed = *mirror_.Input({data_, kType, 3, 2, 1, 3});
  const ConstMatrixView broadcast = *mirror_.Input({data_ + 5, kType, 2, 2, 0, 0});
  const ConstMatrixView reversed = *mirror_.Input({data_ + 4, kType, 2, 2, -2, 1});
  ASSERT_TRUE(mirror_.Input({nullptr, kType, 0, 2}).ok());
  ASSERT_TRUE(mirror_.Fetch(kStream).ok());
  ASSERT_TRUE(mirror_.Deliver().ok());

  EXPECT_EQ(waits_, 1);
  EXPECT_THAT(ValuesOf(plain), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(ValuesOf(columns), ElementsAre(1, 2, 5, 6, 9, 10));
  EXPECT_THAT(ValuesOf(transposed), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(ValuesOf(broadcast), ElementsAre(5, 5, 5, 5));
  EXPECT_THAT(ValuesOf(reversed), ElementsAre(4, 5, 2, 3));
}

TEST_F(HostMirrorTest, OutputsLandAfterTheStreamAndLeaveTheirGapsAlone) {
  const MatrixView plain = *mirror_.Output({data_, DType::kFloat32, 1, 2});
  const MatrixView columns = *mirror_.Output({data_ + 5, DType::kFloat32, 2, 2, 4});
  ASSERT_TRUE(mirror_.Fetch(kStream).ok());
  std::fill_n(static_cast<float*>(plain.data), 2, -1);
  std::iota(static_cast<float*>(columns.data), static_cast<float*>(columns.data) + 4, 20.0F);
  ASSERT_TRUE(mirror_.Deliver().ok());

  EXPECT_EQ(waits_, 1);
  EXPECT_EQ(backend_.queued(), 0);
  EXPECT_THAT(OnDevice(), ElementsAreArray({-1, -1, 2, 3, 4, 20, 21, 7, 8, 22, 23, 11}));
}

TEST_F(HostMirrorTest, ResetForgetsTheArraysAndKeepsTheMemory) {
  const MatrixView columns{data_, DType::kFloat32, 2, 2, 4};
  const void* const first = mirror_.Output(columns)->data;
  const size_t device_bytes = backend_.device_bytes();
  mirror_.Reset();

  EXPECT_EQ(mirror_.Input(columns)->data, first);
  EXPECT_EQ(backend_.device_bytes(), device_bytes);
  ASSERT_TRUE(mirror_.Fetch(kStream).ok());
  ASSERT_TRUE(mirror_.Deliver().ok());
  EXPECT_EQ(waits_, 1);  // There was nothing to deliver.
}

}  // namespace
}  // namespace embedshard::python
