#include "base/whole_file.h"

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/random_name.h"
#include "tests/harness/status_matchers.h"

namespace embedshard {
namespace {

namespace fs = std::filesystem;

TEST(WholeFileTest, OnlyACommitLeavesAFileWhetherOrNotItHadANameBefore) {
  for (const auto open : {&WholeFile::Open, &WholeFile::OpenNamed}) {
    const fs::path folder = absl::StrCat(testing::TempDir(), "whole-", NewRandomName());
    const fs::path path = folder / std::string(255, 'n');  // The longest name there is.
    fs::create_directory(folder);
    const auto write = [&](size_t bytes, bool commit) {
      WholeFile file(path);
      ASSERT_OK((file.*open)());
      ASSERT_OK(file.WriteAt(0, "abc", bytes));
      ASSERT_OK(commit ? file.Commit() : absl::OkStatus());
    };
    write(1, false);
    EXPECT_TRUE(fs::is_empty(folder));
    write(1, true);
    write(2, true);
    write(3, false);
    EXPECT_EQ(fs::file_size(path), 2);
    EXPECT_EQ(fs::remove_all(folder), 2) << "the folder and one file";
  }
}

}  // namespace
}  // namespace embedshard
