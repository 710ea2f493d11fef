// Opening a back end, and its memory and clock.
#include "kernels/backend.h"

#include <limits>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tests/kernels/comparison.h"
#include "tests/kernels/device_batch.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

TEST(OpenBackendTest, AnUnknownDeviceIsRefusedByName) {
  for (const std::string device : {"", "gpu", "cpu:0", "cuda:", "cuda:-1", "cuda:x"}) {
    const absl::Status status = OpenBackend(device).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument) << device;
    EXPECT_NE(status.message().find("'" + device + "'"), std::string::npos) << status;
  }
}

TEST(OpenBackendTest, AMissingGpuIsAnErrorRatherThanTheCpu) {
  EXPECT_FALSE(OpenBackend("cuda:" + std::to_string(GpuCount())).ok());
}

TEST(OpenBackendTest, AutoChoosesCudaOnlyWhereThereIsAGpu) {
  EXPECT_EQ(Must(OpenBackend("auto"))->device(), GpuCount() > 0 ? "cuda:0" : "cpu");
}

TEST_P(BackendTest, ABackendNamesItsDevice) {
  EXPECT_EQ(backend().device(), GetParam());
  EXPECT_EQ(backend().is_host(), backend().device() == "cpu");
  EXPECT_FALSE(backend().description().empty());
}

TEST_P(BackendTest, BytesSurviveCopiesThroughEachKindOfMemory) {
  for (const size_t size : {0, 1, 1000, (2 << 20) + 3}) {
    std::vector<uint8_t> sent(size);
    for (size_t i = 0; i < size; ++i) sent[i] = static_cast<uint8_t>(i % 251);
    std::vector<Buffer> hops;
    const void* from = sent.data();
    for (const Memory memory :
         {Memory::kPinned, Memory::kDevice, Memory::kDevice, Memory::kPinned}) {
      const Buffer& hop = hops.emplace_back(Must(backend().Allocate(size, memory)));
      EXPECT_EQ(hop.size(), size);
      EXPECT_EQ(reinterpret_cast<uintptr_t>(hop.data()) % 64, 0U);
      Must(backend().Copy(from, hop.data(), size));
      from = hop.data();
    }
    Must(backend().Wait());
    EXPECT_EQ(std::vector(hops.back().data<uint8_t>(), hops.back().data<uint8_t>() + size), sent);
  }
}

TEST_P(BackendTest, ALargerAllocationThanFitsIsRefusedWithTheBytesWanted) {
  const MemoryUsage usage = Must(backend().Usage());
  EXPECT_GT(usage.free_bytes, 0);
  EXPECT_LE(usage.free_bytes, usage.total_bytes);
  for (const size_t bytes :
       {static_cast<size_t>(usage.total_bytes) + 1, std::numeric_limits<size_t>::max()}) {
    const absl::Status status = backend().Allocate(bytes, Memory::kDevice).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted) << status;
    EXPECT_NE(status.message().find(std::to_string(bytes)), std::string::npos) << status;
    EXPECT_NE(status.message().find("free"), std::string::npos) << status;
  }
  Generator draw(0);
  ExpectMatchesReference(backend(), draw.AnyScenario(2, 3, 16, 50));
}

TEST_P(BackendTest, ABufferOutlivesItsBackend) {
  const Buffer buffer = Must(Must(OpenBackend(GetParam()))->Allocate(sizeof(int), Memory::kDevice));
  const int sent = 42;
  int received = 0;
  Transfer(backend(), &sent, buffer.data(), sizeof(int));
  Transfer(backend(), buffer.data(), &received, sizeof(int));
  EXPECT_EQ(received, sent);
}

TEST_P(BackendTest, ScratchIsReusedFromStepToStepAndAPlansIsFreedWithIt) {
  const std::unique_ptr<Backend> fresh = Must(OpenBackend(GetParam()));
  const auto scratch = [&] { return Must(fresh->Usage()).scratch_bytes; };
  Generator draw(0);
  Scenario scenario{.tables = {draw.Table(100, 8)}};
  draw.AddFeature(scenario, 0, Pooling::kNone, draw.DrawIds(5000, 100, Ids::kSkewed), {});
  DeviceBatch device(*fresh, scenario);
  std::unique_ptr<Plan> plan = fresh->NewPlan();
  const int64_t before = scratch();
  std::vector<int64_t> after;
  for (int step = 0; step < 4; ++step) {
    device.Lookup();
    device.MakePlan(*plan);
    device.Apply(*plan);
    after.push_back(scratch());
  }
  EXPECT_GT(after[0], before);
  EXPECT_EQ(after, std::vector(4, after[0]));
  plan.reset();
  EXPECT_LT(scratch(), after[0]);
}

TEST_P(BackendTest, OtherThreadsMayAllocateWhileKernelsRun) {
  std::jthread other([&] {
    for (int i = 0; i < 50; ++i) {
      EXPECT_TRUE(backend().Usage().ok());
      EXPECT_TRUE(backend().Allocate(4096, Memory::kDevice).ok());
      EXPECT_TRUE(backend().Allocate(4096, Memory::kPinned).ok());
    }
  });
  Generator draw(0);
  ExpectMatchesReference(backend(), draw.AnyScenario(3, 6, 64, 2000));
}

TEST_P(BackendTest, MarksGiveOneIntervalFewerAndAreThenForgotten) {
  for (const size_t marks : {0, 1, 4, 0, 2}) {
    for (size_t i = 0; i < marks; ++i) Must(backend().Mark());
    EXPECT_EQ(Must(backend().TakeIntervals()).size(), marks == 0 ? 0 : marks - 1);
  }
}

}  // namespace
}  // namespace embedshard::kernels
