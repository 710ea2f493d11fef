#include <cmath>
#include <functional>
#include <vector>

#include "embedshard/v1/shard.pb.h"
#include "table/checks.h"
#include "table/layout.h"
#include "tests/harness/status_matchers.h"
#include "wire/frame.h"
#include "wire/table_codec.h"
#include "wire/tensor_codec.h"
#include "wire/uncached_copy.h"

namespace embedshard::wire {
namespace {

using harness::ValueOf;

class TensorCodecTest : public testing::Test {
 public:
  const std::unique_ptr<kernels::Backend> cpu = ValueOf(kernels::OpenBackend("cpu", 1));
  Pools pools{*cpu};
  v1::UpdateRequest request;
  v1::Tensor& tensor = *request.add_gradients();
};

TEST_F(TensorCodecTest, IndicesAreLittleEndianAndSurvivePacking) {
  const std::string bytes("\x02\x01\0\0\xFF\xFF\xFF\x7F", 8);
  tensor.set_dtype(v1::INT32);
  tensor.set_data(bytes);
  const Payload payload = ValueOf(Pack(request, pools));
  const IndexView ids = ValueOf(PayloadReader(payload).Indices(tensor, "ids"));
  EXPECT_EQ(ids[0], 0x0102);
  EXPECT_EQ(ids[1], 0x7FFFFFFF);
  ASSERT_OK(Unpack(payload, pools, request));
  EXPECT_EQ(tensor.data(), bytes);
}

TEST_F(TensorCodecTest, AMatrixIsReadOnlyAsItsOwnSizeAndType) {
  tensor.set_dtype(v1::BFLOAT16);
  tensor.set_data("aabbccddeeff");
  const Payload payload = ValueOf(Pack(request, pools));
  PayloadReader reader(payload);
  EXPECT_EQ(*static_cast<const char*>(ValueOf(reader.Matrix(tensor, 2, 3, "m")).Row(1)), 'd');
  EXPECT_FAILS(reader.Matrix(tensor, 2, 4, "m"), kInvalidArgument, "m has 12 bytes, want 16");
  EXPECT_FAILS(reader.Indices(tensor, "m"), kInvalidArgument, "m has type BFLOAT16");
  tensor.set_dtype(static_cast<v1::DataType>(99));
  EXPECT_FAILS(reader.Matrix(tensor, 1, 3, "m"), kInvalidArgument, "m has type 99");
  EXPECT_OK(reader.Matrix(v1::Tensor(), 0, 4, "m"));
}

TEST_F(TensorCodecTest, TensorsLieWithinThePayloadAndApart) {
  tensor.set_dtype(v1::INT32);
  tensor.set_data("abcdefgh");
  const Payload payload = ValueOf(Pack(request, pools));
  PayloadReader reader(payload);
  ASSERT_OK(reader.Indices(tensor, "ids"));
  EXPECT_OK(reader.CheckDisjoint());
  ASSERT_OK(reader.Indices(tensor, "offsets"));
  EXPECT_FAILS(reader.CheckDisjoint(), kInvalidArgument, "overlap");
  for (const int64_t offset : {int64_t{-256}, int64_t{1}, int64_t{1} << 20, INT64_MAX - 255}) {
    tensor.set_offset(offset);
    EXPECT_FAILS(reader.Indices(tensor, "ids"), kInvalidArgument, "ids");
  }
}

TEST(FrameTest, AMessageSplitsTheSameWhereverItIsCutAndAShortOneIsRefused) {
  v1::LookupRequest body;
  body.add_tables()->set_name("t");
  std::string message = body.SerializeAsString();
  AppendEpoch(7, message);
  AppendEnvelope("xy", message);
  AppendPayloadHeader(5, message);
  message += "hello";
  const std::string_view whole = message;
  for (size_t cut = 0; cut <= whole.size(); ++cut) {
    const Frame frame = ValueOf(SplitFrame(std::array{whole.substr(0, cut), whole.substr(cut)}));
    EXPECT_EQ(frame.body, body.SerializeAsString());
    EXPECT_EQ(frame.epoch, 7);
    EXPECT_EQ(frame.envelope, "xy");
    std::string payload;
    for (const std::string_view piece : frame.payload) payload += piece;
    EXPECT_EQ(payload, "hello");
  }
  EXPECT_FAILS(SplitFrame(std::array{whole.substr(0, whole.size() - 1)}), kInvalidArgument, "");
}

using Change = std::function<void(TableDefinition&)>;

TableDefinition Changed(const Change& change) {
  TableDefinition definition{.name = "t", .rows = 10, .dim = 4, .sharding = Sharding::kRows};
  change(definition);
  return definition;
}

TEST(DefinitionTest, EveryFieldSurvivesTheWireAndIsNamedWhenItDiffers) {
  const std::vector<std::pair<const char*, Change>> changes = {
      {"with rows 10, not 11", [](auto& d) { d.rows = 11; }},
      {"with dim", [](auto& d) { d.dim = 5; }},
      {"with dtype", [](auto& d) { d.dtype = DType::kBFloat16; }},
      {"with padding_id none, not 0", [](auto& d) { d.padding_id = 0; }},
      {"with sharding", [](auto& d) { d.sharding = Sharding::kTable; }},
      {"with init", [](auto& d) { d.init = Initializer::Constant(0); }},
      {"with init", [](auto& d) { d.init = Initializer::Uniform(0, 0.01F); }},
      {"with seed", [](auto& d) { d.seed = ~uint64_t{0}; }},
      {"optimizer.kind", [](auto& d) { d.optimizer.kind = Optimizer::Kind::kAdagrad; }},
      {"optimizer.eps", [](auto& d) { d.optimizer.eps = std::nextafter(1e-8F, 1.0F); }},
      {"optimizer.initial_accumulator", [](auto& d) { d.optimizer.initial_accumulator = 1; }},
      {"optimizer.weight_decay ", [](auto& d) { d.optimizer.weight_decay = 1; }},
      {"weight_decay_mode", [](auto& d) { d.optimizer.weight_decay_mode = Optimizer::Decay::kL2; }},
      {"optimizer.max_norm", [](auto& d) { d.optimizer.max_norm = 1; }},
      {"optimizer.beta1", [](auto& d) { d.optimizer.beta1 = 0; }},
      {"optimizer.beta2", [](auto& d) { d.optimizer.beta2 = 0; }}};
  const TableDefinition plain = Changed([](auto&) {});
  for (const auto& [message, change] : changes) {
    const TableDefinition changed = Changed(change);
    EXPECT_TRUE(ValueOf(Decode(Encode(changed))) == changed) << message;
    EXPECT_OK(CheckSameDefinition(changed, changed));
    EXPECT_FAILS(CheckSameDefinition(plain, changed), kAlreadyExists, message);
  }
  const TableDefinition slower = Changed([](auto& d) { d.optimizer.lr = 0; });
  EXPECT_TRUE(ValueOf(Decode(Encode(slower))) == slower);
  EXPECT_OK(CheckSameDefinition(plain, slower)) << "the rate is no part of a table's identity";
}

TEST(DefinitionTest, ImpossibleTablesAreRefusedByField) {
  const std::vector<std::pair<const char*, Change>> changes = {
      {"want a name", [](auto& d) { d.name.clear(); }},
      {"want a name", [](auto& d) { d.name = std::string(256, 'n'); }},
      {"table 'a\\nz': want a name", [](auto& d) { d.name = std::string("a\nz"); }},
      {"rows is 0", [](auto& d) { d.rows = 0; }},
      {"rows is 4611686018427387904", [](auto& d) { d.rows = int64_t{1} << 62; }},
      {"dim is 4097", [](auto& d) { d.dim = 4097; }},
      {"padding_id is 10", [](auto& d) { d.padding_id = 10; }},
      {"padding_id is -1", [](auto& d) { d.padding_id = -1; }},
      {"optimizer.lr is nan", [](auto& d) { d.optimizer.lr = NAN; }},
      {"optimizer.eps is 0", [](auto& d) { d.optimizer.eps = 0; }},
      {"optimizer.beta2 is 1", [](auto& d) { d.optimizer.beta2 = 1; }},
      {"optimizer.kind is 9", [](auto& d) { d.optimizer.kind = static_cast<Optimizer::Kind>(9); }},
      {"init is uniform(1, 0)", [](auto& d) { d.init = Initializer::Uniform(1, 0); }},
      {"init is normal(0, -1)", [](auto& d) { d.init = Initializer::Normal(0, -1); }},
      {"float16 can hold", [](auto& d) {
         d.dtype = DType::kFloat16;
         d.init = Initializer::Constant(1e5);
       }}};
  for (const auto& [message, change] : changes) {
    EXPECT_FAILS(Decode(Encode(Changed(change))), kInvalidArgument, message);
  }
}

TEST(DefinitionTest, UnsetFieldsTakeTheDefaultsOfTheirOptimizer) {
  v1::TableDefinition message;
  message.set_name("t");
  message.set_rows(10);
  message.set_dim(4);
  EXPECT_TRUE(ValueOf(Decode(message)) == (TableDefinition{"t", 10, 4}));
  message.mutable_optimizer()->set_kind(v1::Optimizer::ADAGRAD);
  EXPECT_TRUE(ValueOf(Decode(message)).optimizer == Optimizer::Adagrad());
}

TEST(DefinitionTest, TablesAreSpreadFrom64MiBOfWeightsAndState) {
  EXPECT_EQ(ResolveSharding({"t", (1 << 20) - 1, 15}), Sharding::kTable);
  EXPECT_EQ(ResolveSharding({"t", 1 << 20, 15}), Sharding::kRows);
}

TEST(UncachedCopyTest, JoinsPiecesOfAnySizeAtAnyAddress) {
  std::string text(3000, 0);
  for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>(1 + i % 251);
  const std::string_view all = text;
  for (size_t start = 0; start < 70; ++start) {
    for (const size_t cut : {0, 1, 63, 64, 65, 1500, 3000}) {
      std::string to(start + text.size() + 64, 0);
      wire::CopyUncached({{all.substr(0, cut), all.substr(cut)}}, &to[start]);
      ASSERT_EQ(to, std::string(start, 0) + text + std::string(64, 0)) << start << " " << cut;
    }
  }
}

}  // namespace
}  // namespace embedshard::wire
