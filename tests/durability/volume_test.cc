// What a shard finds out about its checkpoint directory as it starts.
#include "server/store/volume.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/durability/disk.h"

namespace embedshard::server {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST(VolumeTest, ADirectoryThatCannotRenameIsRefusedUnlessItHasCheckpoints) {
  Disk bucket;
  bucket.ForbidRenames();
  const absl::Status refusal = CheckVolume(bucket, kRoot);
  EXPECT_TRUE(absl::IsFailedPrecondition(refusal)) << refusal;
  EXPECT_THAT(std::string(refusal.message()), HasSubstr("root cannot rename a file"));

  ASSERT_TRUE(bucket.Write("root/copied.manifest.json", "").ok());
  EXPECT_TRUE(CheckVolume(bucket, kRoot).ok());
  EXPECT_THAT(*bucket.List("root/shards"), IsEmpty());
}

TEST(VolumeTest, ADiskPassesAndIsLeftAsItWasWheneverItFillsUp) {
  bool filled = true;
  for (int operations = 0; filled; ++operations) {
    Disk disk;
    ASSERT_TRUE(disk.MakeFolder("root/shards").ok());
    disk.FailAfter(operations, /*full=*/true);
    EXPECT_TRUE(CheckVolume(disk, kRoot).ok()) << operations;
    filled = disk.failed();
    EXPECT_THAT(*disk.List("root/shards"), IsEmpty()) << operations;
  }
}

}  // namespace
}  // namespace embedshard::server
