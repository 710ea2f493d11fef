// Shares of a payload in a device's memory, through a socket that takes them by fits and starts.
#include "wire/lanes/pump.h"

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <random>
#include <string>
#include <thread>

#include "tests/harness/status_matchers.h"
#include "tests/server/deferred_backend.h"

namespace embedshard::wire {
namespace {

using harness::ValueOf;

class PumpTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "Cuda" && kernels::GpuCount() == 0) GTEST_SKIP() << "no GPU";
  }

  static std::unique_ptr<kernels::Backend> NewBackend() {
    if (GetParam() == "Deferred") return std::make_unique<kernels::DeferredBackend>();
    return ValueOf(kernels::OpenBackend(GetParam() == "Cuda" ? "cuda:0" : "cpu", 1));
  }
};

TEST_P(PumpTest, EveryByteArrivesWhetherOrNotTheEndsWaitForTheSocket) {
  constexpr int kLanes = 3;
  std::string bytes((10 << 20) + 12345, '\0');
  std::minstd_rand random(1);
  for (char& byte : bytes) byte = static_cast<char>(random() >> 8);
  const std::array backends = {NewBackend(), NewBackend()};
  Pools source(*backends[0]);
  Pools target(*backends[1]);
  const Payload from = ValueOf(source.NewPayload(std::ssize(bytes)));
  ASSERT_OK(source.Write(from, 0, {{std::string_view(bytes)}}));
  const Payload to = ValueOf(target.NewPayload(from.size));
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  LaneSocket sender{Descriptor(ends[0])};
  LaneSocket receiver{Descriptor(ends[1])};

  constexpr std::chrono::milliseconds kPatience(100);
  for (int place = 0; place < kLanes; ++place) {
    const std::jthread sending([&] {
      Share share = ShareOf(from.size, place, kLanes);
      const auto linger = [&] { return place != 0 && sender.Await(kPatience); };
      while (!ValueOf(SendShare(from, source, share, sender, linger))) sender.Await(kPatience);
    });
    Share share = ShareOf(to.size, place, kLanes);
    const auto linger = [&] { return place != 1 && receiver.Await(kPatience); };
    while (!ValueOf(ReceiveShare(receiver, share, to, target, linger))) receiver.Await(kPatience);
  }
  EXPECT_TRUE(ValueOf(target.Read(to, 0, to.size)).bytes == bytes);
}

INSTANTIATE_TEST_SUITE_P(, PumpTest, testing::Values("Cpu", "Deferred", "Cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace embedshard::wire
