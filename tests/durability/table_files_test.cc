// Export and import, of good files and bad.

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "tests/durability/job.h"

namespace embedshard {
namespace {

using testing::ElementsAre;

template <typename T>
std::string Bytes(std::initializer_list<T> values, bool big_endian = false) {
  std::string bytes;
  for (const T& value : values) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
    if (big_endian) std::reverse(bytes.end() - sizeof(T), bytes.end());
  }
  return bytes;
}

std::string Npy(const std::string& type, const std::string& shape, const std::string& data,
                bool by_columns = false, int version = 1) {
  const std::string header = "{'descr': '" + type +
                             "', 'fortran_order': " + (by_columns ? "True" : "False") +
                             ", 'shape': " + shape + ", }  \n";
  return "\x93NUMPY" + Bytes<uint16_t>({static_cast<uint16_t>(version)}) +
         Bytes<size_t>({header.size()}).substr(0, version == 1 ? 2 : 4) + header + data;
}

std::string Tensor(const std::string& name, const std::string& type, const std::string& shape,
                   int begin, int end) {
  return '"' + name + R"(":{"dtype":")" + type + R"(","shape":)" + shape + R"(,"data_offsets":[)" +
         std::to_string(begin) + "," + std::to_string(end) + "]}";
}

std::string Safetensors(const std::string& tensors, const std::string& data) {
  return Bytes<uint64_t>({tensors.size() + 2}) + "{" + tensors + "}" + data;
}

std::string OneToSix() { return Bytes<float>({1, 2, 3, 4, 5, 6}); }

class TableFilesTest : public FleetTest {
 protected:
  absl::Status Import(const Table& table, const std::string& bytes,
                      const std::string& tensor = "") const {
    WriteFile(path_, bytes);
    return table.Import(path_, tensor);
  }

  const Scratch folder_;
  const std::string path_ = folder_ / "weights é.bin";
};

INSTANTIATE_TEST_SUITE_P(, TableFilesTest,
                         testing::Values(Arrangement{false, 3}, Arrangement{true, 3}),
                         NameOfArrangement);

TEST_P(TableFilesTest, EveryKindOfTableComesBackFromItsExport) {
  CreateTables(fleet());
  ASSERT_OK(ValueOf(fleet().OpenTable("keyed")).Export(path_));  // It has no rows yet.
  ASSERT_OK(ValueOf(fleet().OpenTable("keyed")).Import(path_));
  Job(fleet()).Train(0, 5);
  for (const TableStatus& status : ValueOf(fleet().ListTables())) {
    SCOPED_TRACE(status.definition.name);
    const Table table = ValueOf(fleet().OpenTable(status.definition.name));
    ASSERT_OK(table.Export(path_));
    TableDefinition definition = status.definition;
    definition.name += " copy";
    const Table copy = Create(definition);
    ASSERT_OK(copy.Import(path_));
    const Ids ids = definition.keys ? ValueOf(table.Ids()) : Iota(definition.rows);
    EXPECT_EQ(WeightsOf(copy, ids), WeightsOf(table, ids));
  }
}

TEST_P(TableFilesTest, ATableOfSeveralPiecesReportsProgress) {
  const Table table = Create({.name = "t", .rows = 4100, .dim = 1024});
  std::vector<double> shares;
  const Progress note = [&](double done, double total) { shares.push_back(done / total); };
  ASSERT_OK(table.Export(path_, note));
  ASSERT_GE(shares.size(), 2);
  EXPECT_TRUE(std::ranges::is_sorted(shares));
  EXPECT_LT(shares.front(), 1);
  EXPECT_EQ(shares.back(), 1);
  shares.clear();
  const Table copy = Create({.name = "copy", .rows = 4100, .dim = 1024});
  ASSERT_OK(copy.Import(path_, "", note));
  EXPECT_EQ(shares.back(), 1);
  EXPECT_EQ(WeightsOf(copy, {0, 4095, 4096, 4099}), WeightsOf(table, {0, 4095, 4096, 4099}));
}

TEST_P(TableFilesTest, ImportsEachLayoutOfAMatrix) {
  const Table table = Create({.name = "t", .rows = 3, .dim = 2});
  const std::string halves = Bytes<uint16_t>({0x3C00, 0x4000, 0x4200, 0x4400, 0x4500, 0x4600});
  const std::string brains = Bytes<uint16_t>({0x3F80, 0x4000, 0x4040, 0x4080, 0x40A0, 0x40C0});
  for (const std::string& file : {
           Npy("<f4", "(3, 2)", OneToSix()),
           Npy("<f4", "(3, 2)", OneToSix(), /*by_columns=*/false, /*version=*/2),
           Npy("<f4", "(3L, 2L)", OneToSix()),
           Npy("<f2", "(3, 2)", halves),
           Npy(">f8", "(3, 2)", Bytes<double>({1, 2, 3, 4, 5, 6}, /*big_endian=*/true)),
           Npy("<f4", "(3, 2)", Bytes<float>({1, 3, 5, 2, 4, 6}), /*by_columns=*/true),
           Safetensors(Tensor("weight", "BF16", "[3,2]", 0, 12), brains),
           Safetensors(R"("__metadata__":{"format":"pt"},)" + Tensor("flag", "BOOL", "[1]", 0, 1) +
                           "," + Tensor("model.embed", "F32", "[3,2]", 1, 25),
                       "x" + OneToSix()),
           Safetensors(
               Tensor("ids", "I32", "[3]", 0, 12) + "," + Tensor("weight", "F32", "[3,2]", 12, 36),
               Bytes<int32_t>({2, 0, 1}) + Bytes<float>({5, 6, 1, 2, 3, 4})),
       }) {
    SCOPED_TRACE(testing::PrintToString(file));
    ASSERT_OK(Import(table, Npy("<f4", "(3, 2)", std::string(24, '\0'))));
    EXPECT_OK(Import(table, file));
    EXPECT_THAT(WeightsOf(table, Iota(3)), ElementsAre(1, 2, 3, 4, 5, 6));
  }

  const std::string two =
      Safetensors(Tensor("a", "F32", "[3,2]", 0, 24) + "," + Tensor("b", "F32", "[3,2]", 24, 48),
                  OneToSix() + Bytes<float>({6, 5, 4, 3, 2, 1}));
  EXPECT_FAILS(Import(table, two), kInvalidArgument, "'a' 'b'");
  EXPECT_FAILS(Import(table, two, "c"), kInvalidArgument, "'a' 'b'");
  EXPECT_OK(Import(table, two, "b"));
  EXPECT_THAT(WeightsOf(table, Iota(3)), ElementsAre(6, 5, 4, 3, 2, 1));
}

TEST_P(TableFilesTest, AMalformedFileIsExplainedAndChangesNoRow) {
  const Table table = Create({.name = "t", .rows = 3, .dim = 2, .dtype = DType::kFloat16});
  const Floats before = WeightsOf(table, Iota(3));
  const std::string npy = Npy("<f4", "(3, 2)", OneToSix());
  const std::string weight = Tensor("weight", "F32", "[3,2]", 0, 24);
  const auto with_ids = [&](std::initializer_list<int64_t> ids) {
    return Safetensors(weight + "," + Tensor("ids", "I64", "[3]", 24, 48), OneToSix() + Bytes(ids));
  };
  std::string from_windows = npy;
  from_windows.insert(npy.find('\n'), "\r");
  for (const auto& [file, complaint] : std::vector<std::pair<std::string, std::string>>{
           {"", "empty"},
           {"1,2\n3,4\n5,6\n", "neither"},
           {"PK\3\4 and so on", "zip"},
           {"\x1f\x8b\x08 and so on", "compressed"},
           {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
           {from_windows, "after"},
           {npy + npy, "after"},
           {Npy("<i4", "(3, 2)", OneToSix()), "'<i4'"},
           {Npy("|O", "(3, 2)", OneToSix()), "'|O'"},
           {Npy("<f4", "(6,)", OneToSix()), "(6,)"},
           {Npy("<f4", "(-3, 2)", OneToSix()), "(-3,2)"},
           {Npy("<f4", "(4611686018427387904, 4)", OneToSix()), "cut short"},
           {Npy("<f4", "(2, 3)", OneToSix()), "2 x 3, want 3 x 2"},
           {Npy("<f4", "(3, 2)", Bytes<float>({1, 2, 3, 4, 5, NAN})), "[2, 1]"},
           {Npy("<f4", "(3, 2)", Bytes<float>({1, 2, 3, 4, 1e6, 6})), "[2, 0]"},
           {Safetensors(weight, OneToSix() + "x"), "after"},
           {Safetensors(weight + ",", OneToSix()), "JSON"},
           {Safetensors(R"("weight":3)", ""), "lacks"},
           {Safetensors(Tensor("weight", "F32", "[3,2]", 24, 0), OneToSix()), "past the end"},
           {Safetensors(Tensor("weight", "F32", "[3,3]", 0, 24), OneToSix()), "its shape"},
           {Safetensors(Tensor("weight", "I32", "[3,2]", 0, 24), OneToSix()), "no matrix"},
           {Safetensors(weight + "," + Tensor("ids", "I64", "[3]", 0, 24), OneToSix()), "overlap"},
           {with_ids({0, 1, 3}), "is 3"},
           {with_ids({0, 1, 1}), "distinct"},
       }) {
    EXPECT_FAILS(Import(table, file), kInvalidArgument, complaint);
  }
  for (const std::string& whole : {npy, Safetensors(weight, OneToSix())}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_FAILS(Import(table, whole.substr(0, size)), kInvalidArgument, path_);
    }
  }
  EXPECT_EQ(WeightsOf(table, Iota(3)), before);
  EXPECT_FAILS(Import(Create({.name = "keyed", .dim = 2, .keys = Keys{.capacity = 9}}), npy),
               kInvalidArgument, "'ids'");
}

TEST_P(TableFilesTest, AFailedExportLeavesWhatWasThere) {
  const Table table = Create({.name = "t", .rows = 3, .dim = 2});
  EXPECT_FAILS(table.Import(folder_ / "absent"), kNotFound, "absent");
  EXPECT_FAILS(table.Import(folder_ / ""), kInvalidArgument, "folder");
  EXPECT_FAILS(table.Export(folder_ / "absent/file"), kNotFound, "absent/file");
  EXPECT_FAILS(table.Export(folder_ / ""), kInvalidArgument, "folder");

  WriteFile(path_, "earlier");
  ASSERT_OK(fleet().DropTable("t"));
  EXPECT_FAILS(table.Export(path_), kNotFound, "'t'");
  EXPECT_EQ(ReadFile(path_), "earlier");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_ / ""), {}), 1);
}

}  // namespace
}  // namespace embedshard
