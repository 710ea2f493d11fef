#include <unistd.h>

#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/block_pool.h"
#include "tests/kernels/device_arrays.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

std::vector<int32_t> Counting(size_t count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

// Through a kernel, which may reach less than a copy can.
std::vector<int32_t> ReadByKernel(Backend& backend, const void* data, size_t count) {
  const DeviceArray<int32_t> copy(backend, std::vector<int32_t>(count, -1));
  const BlockCopy block{data, copy.data(), static_cast<int64_t>(4 * count)};
  Must(backend.CopyBlocks({&block, 1}));
  return copy.Read();
}

TEST_P(BackendTest, ARegionKeepsItsContentsAsItGrowsAndWhenItCannot) {
  const std::vector<int32_t> values = Counting(1000);
  const size_t bytes = 4 * values.size();
  for (const Memory memory : {Memory::kDevice, Memory::kPinned}) {
    const std::unique_ptr<Region> region = backend().NewRegion(memory);
    std::vector<size_t> ends;
    for (const size_t size : {bytes, 10 * bytes, size_t{40} << 20, size_t{45} << 20}) {
      Must(region->Grow(size));
      ASSERT_GE(region->size(), size);
      Must(backend().CopyNow(values.data(), region->data() + size - bytes, bytes));
      ends.push_back(size);
    }
    EXPECT_TRUE(absl::IsResourceExhausted(region->Grow(size_t{1} << 44)));
    for (const size_t end : ends) {
      EXPECT_EQ(ReadByKernel(backend(), region->data() + end - bytes, values.size()), values);
    }
  }
}

TEST_P(BackendTest, SharedMemoryStartsAsZerosAndOutlivesTheSideThatOfferedIt) {
  Sharing* const sharing = backend().sharing();
  ASSERT_EQ(sharing == nullptr, backend().is_host());
  if (sharing == nullptr) return;
  int descriptor = -1;
  Buffer offered = Must(sharing->Offer(kSharedGranule, descriptor));
  const Buffer accepted = Must(sharing->Accept(kSharedGranule, descriptor));
  close(descriptor);
  EXPECT_EQ(ReadByKernel(backend(), accepted.data(), 100), std::vector<int32_t>(100));
  const std::vector<int32_t> values = Counting(100);
  Must(backend().CopyNow(values.data(), offered.data(), 400));
  offered = Buffer();
  EXPECT_EQ(ReadByKernel(backend(), accepted.data(), 100), values);
}

TEST_P(BackendTest, APoolLendsABlockAgainUnlessItIsSpoiledOrFarTooLarge) {
  BlockPool pool(backend(), Memory::kDevice);
  const std::byte* const first = Must(pool.Borrow(8 << 20))->data();
  EXPECT_EQ(Must(pool.Borrow(7 << 20))->data(), first);
  EXPECT_EQ(pool.held_bytes(), 8 << 20);
  EXPECT_NE(Must(pool.Borrow(1 << 20))->data(), first);
  Must(pool.Borrow(8 << 20))->spoiled = true;
  EXPECT_EQ(pool.held_bytes(), 1 << 20);
  pool.Trim();
  EXPECT_EQ(pool.held_bytes(), 0);
}

}  // namespace
}  // namespace embedshard::kernels
