// What only the CPU back end has: threads, instruction sets and the host's limits.
#include <unistd.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/runtime/host_limits.h"
#include "kernels/cpu/runtime/thread_pool.h"
#include "tests/kernels/comparison.h"
#include "tests/kernels/device_batch.h"

namespace embedshard::kernels::cpu {
namespace {

TEST(CpuBackendTest, ThreadsAndInstructionSetsChangeNoBit) {
  const auto plainest = OpenCpuBackend(1, Instructions::kBaseline);
  for (int seed = 0; seed < 18; ++seed) {
    Generator draw(seed);
    const Scenario scenario =
        seed % 2 == 0 ? draw.AnyScenario(2, 5, 24, 40'000) : draw.AnyScenario(4, 8, 600, 1000);
    const int threads = std::array{1, 2, 7}[seed % 3];
    EXPECT_TRUE(
        SameBits(AllResults(*OpenCpuBackend(threads), scenario), AllResults(*plainest, scenario)));
  }
}

// Outputs that outgrow the caches are written with other instructions, where alignment allows.
TEST(CpuBackendTest, LargeOutputsMatchTheReference) {
  Generator draw(0);
  Scenario scenario{.tables = {draw.Table(20, 1024), draw.Table(20, 32, DType::kFloat16)}};
  draw.AddFeature(scenario, 0, Pooling::kNone, draw.DrawIds(4200, 20, Ids::kUniform), {});
  for (int f = 0; f < 40; ++f) draw.AddAnyFeature(scenario, f % 2, 30);
  for (const Instructions instructions : {Instructions::kBest, Instructions::kBaseline}) {
    ExpectMatchesReference(*OpenCpuBackend(2, instructions), scenario);
  }
}

TEST(CpuBackendTest, InstructionSetsGiveTheSameInitialValues) {
  const auto initial = [](Instructions instructions) {
    const auto backend = OpenCpuBackend(2, instructions);
    const DeviceMatrix weights(*backend, DType::kFloat32, 5000, 67);
    Must(backend->Initialize({.weights = weights.view()}, Initializer::Normal(0.1F, 0.7F)));
    return weights.Read();
  };
  EXPECT_TRUE(SameBits(initial(Instructions::kBest), initial(Instructions::kBaseline)));
}

TEST(CpuBackendTest, ARowsSumDoesNotDependOnWhereTheRowLies) {
  constexpr int64_t kRows = 500;
  const auto backend = OpenCpuBackend(2);
  Generator draw(0);
  Scenario scenario{.tables = {draw.Table(kRows, 1)}};
  draw.AddFeature(scenario, 0, Pooling::kNone, draw.DrawIds(100'000, kRows, Ids::kSkewed), {});
  const auto sums = [&] {
    DeviceBatch device(*backend, scenario);
    const auto plan = backend->NewPlan();
    device.MakePlan(*plan);
    return device.SumGradients(*plan)[0];
  };
  const std::vector<float> want = sums();
  for (int64_t& id : scenario.features[0].ids) id = kRows - 1 - id;
  const std::vector<float> mirrored = sums();
  EXPECT_TRUE(SameBits({mirrored.rbegin(), mirrored.rend()}, want));
}

TEST(ThreadPoolTest, EachTaskOfEachLoopRunsOnce) {
  ThreadPool pool(5);
  for (int loop = 0; loop < 2000; ++loop) {
    std::vector<int> runs(loop % 40);
    pool.Run(std::ssize(runs), [&](int64_t i) { ++runs[i]; });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
  }
}

TEST(ThreadPoolTest, EveryThreadJoinsALoopThatNeedsThemAll) {
  ThreadPool pool(4);
  for (int loop = 0; loop < 20; ++loop) {
    std::atomic<int> arrived = 0;
    pool.Run(4, [&](int64_t /*i*/) {
      ++arrived;
      while (arrived < 4) std::this_thread::yield();
    });
    ASSERT_EQ(arrived, 4);
  }
}

// A made-up /proc and /sys, for a host with 1,024,000 bytes of which 819,200 are available.
class HostLimitsTest : public testing::Test {
 protected:
  void SetUp() override {
    Write("proc/meminfo", "MemTotal: 1000 kB\nMemFree: 1 kB\nMemAvailable: 800 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  const std::filesystem::path& root() const { return root_; }

  void Write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

 private:
  std::filesystem::path root_ = testing::TempDir() + "/host_limits_" + std::to_string(getpid());
};

TEST_F(HostLimitsTest, WithoutALimitTheHostsMemoryCounts) {
  Write("proc/self/cgroup", "0::/job\n");
  Write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(ReadHostMemory(root()).total_bytes, 1'024'000);
  EXPECT_EQ(ReadHostMemory(root()).free_bytes, 819'200);
}

TEST_F(HostLimitsTest, TheTightestAncestorBindsAndThePageCacheIsFree) {
  Write("proc/self/cgroup", "0::/pod/job\n");
  Write("sys/fs/cgroup/pod/job/memory.max", "4000\n");
  Write("sys/fs/cgroup/pod/job/memory.current", "1000\n");
  Write("sys/fs/cgroup/pod/memory.max", "5000\n");
  Write("sys/fs/cgroup/pod/memory.current", "4500\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 4200\ninactive_file 200\nactive_file 100\n");
  EXPECT_EQ(ReadHostMemory(root()).total_bytes, 4000);
  EXPECT_EQ(ReadHostMemory(root()).free_bytes, 800);
}

TEST_F(HostLimitsTest, AVersion1ContainerSeesItsLimitAtTheTop) {
  Write("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  Write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(ReadHostMemory(root()).total_bytes, 4000);
  EXPECT_EQ(ReadHostMemory(root()).free_bytes, 1500);
  EXPECT_EQ(UsableCores(root()), 1);
}

TEST_F(HostLimitsTest, ACpuQuotaLimitsTheCores) {
  const int all = UsableCores(root());
  Write("proc/self/cgroup", "0::/\n");
  Write("sys/fs/cgroup/cpu.max", "max 100000\n");
  EXPECT_EQ(UsableCores(root()), all);
  Write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(UsableCores(root()), 1);
}

}  // namespace
}  // namespace embedshard::kernels::cpu
