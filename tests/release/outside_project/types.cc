// Every struct's fields, with their types, order and defaults, and every enumerator.

#include <embedshard/client.h>

#include <array>
#include <chrono>
#include <concepts>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "checks.h"

using namespace embedshard;  // NOLINT(google-build-using-namespace)
using namespace std::chrono_literals;

namespace {

using std::optional;
using std::string;
using std::chrono::milliseconds;
template <typename Value>
using ByName = std::map<string, Value>;

// Says that a field has exactly this type.
template <typename Type, typename Struct>
Type Struct::* Is(std::type_identity_t<Type> Struct::* field) {
  return field;
}

// These are the struct's first fields, in order, so `Struct{a, b, c}` still means what it did. A
// field put between them either takes a value that is not of its type, or moves the next along.
template <typename Struct, typename... Types>
bool Begins(const Struct& example, Types Struct::*... fields) {
  const Struct copy{example.*fields...};
  size_t end = 0;
  const auto follows = [&]<typename Type>(const Type& field) {
    const size_t offset = (end + alignof(Type) - 1) / alignof(Type) * alignof(Type);
    end = offset + sizeof(Type);
    return reinterpret_cast<const char*>(&field) == reinterpret_cast<const char*>(&copy) + offset;
  };
  return (follows(copy.*fields) && ...);
}

template <auto... kValues>
constexpr bool CountFromZero() {
  int next = 0;
  return ((static_cast<int>(kValues) == next++) && ...);
}

using Kind = Optimizer::Kind;
using Decay = Optimizer::Decay;
using Draw = Initializer::Kind;
static_assert(CountFromZero<DType::kFloat32, DType::kFloat16, DType::kBFloat16>());
static_assert(CountFromZero<Pooling::kNone, Pooling::kSum, Pooling::kMean, Pooling::kMax>());
static_assert(CountFromZero<Sharding::kAuto, Sharding::kRows, Sharding::kTable>());
static_assert(
    CountFromZero<WhenFull::kRefuse, WhenFull::kEvictLeastRecent, WhenFull::kEvictLeastFrequent>());
static_assert(CountFromZero<Reduction::kMean, Reduction::kMeanOfActive, Reduction::kSum>());
static_assert(CountFromZero<Kind::kRowwiseAdagrad, Kind::kAdagrad, Kind::kSgd, Kind::kAdam>());
static_assert(CountFromZero<Decay::kNone, Decay::kL2, Decay::kDecoupled>());
static_assert(CountFromZero<Draw::kConstant, Draw::kUniform, Draw::kNormal>());
static_assert(kHost == -1 && SizeOf(DType::kFloat32) == 4 && SizeOf(DType::kBFloat16) == 2);

static_assert(std::same_as<Streams, std::map<int, uintptr_t>>);
static_assert(std::same_as<Progress, std::function<void(int64_t, int64_t)>>);
static_assert(std::same_as<MatrixView, BasicMatrixView<void>>);
static_assert(std::same_as<ConstMatrixView, BasicMatrixView<const void>>);
static_assert(std::same_as<Rows, BasicRows<MatrixView>>);
static_assert(std::same_as<ConstRows, BasicRows<ConstMatrixView>>);
static_assert(std::regular<SavedFeature> && std::copyable<Fleet> && std::copyable<Table> &&
              std::copyable<Writer> && std::copyable<Prefetched>);

void CheckOptimizers() {
  using O = Optimizer;
  Check(Begins(O{}, Is<Kind>(&O::kind), Is<float>(&O::lr), Is<float>(&O::eps),
               Is<float>(&O::initial_accumulator), Is<float>(&O::weight_decay),
               Is<Decay>(&O::weight_decay_mode), Is<float>(&O::max_norm), Is<float>(&O::beta1),
               Is<float>(&O::beta2)));
  Check(O{} == O{Kind::kRowwiseAdagrad, 0.01F, 1e-8F, 0, 0, Decay::kNone, 0, 0.9F, 0.999F});
  Check(O::RowwiseAdagrad() == O{} && O::RowwiseAdagrad(2).lr == 2);
  Check(O::Adagrad() == O{Kind::kAdagrad, 0.01F, 1e-10F} && O::Adagrad(2).lr == 2);
  Check(O::Sgd() == O{Kind::kSgd, 0.001F} && O::Sgd(2).lr == 2);
  Check(O::Adam() == O{Kind::kAdam, 0.001F} && O::Adam(2).lr == 2);

  using I = Initializer;
  Check(Begins(I{}, Is<Draw>(&I::kind), Is<float>(&I::first), Is<float>(&I::second)));
  Check(I{} == I::Normal(0, 0.01F) && I::Normal(1, 2) == I{Draw::kNormal, 1, 2});
  Check(I::Constant(1) == I{Draw::kConstant, 1, 0} && I::Uniform(1, 2) == I{Draw::kUniform, 1, 2});
}

void CheckDefinitions() {
  Check(Begins(Keys{}, Is<int64_t>(&Keys::capacity), Is<WhenFull>(&Keys::when_full),
               Is<int64_t>(&Keys::admit_after), Is<int64_t>(&Keys::time_to_live)));
  Check(Keys{} == Keys{0, WhenFull::kRefuse, 1, 0});

  using D = TableDefinition;
  Check(Begins(D{}, Is<string>(&D::name), Is<int64_t>(&D::rows), Is<int64_t>(&D::dim),
               Is<Optimizer>(&D::optimizer), Is<DType>(&D::dtype),
               Is<optional<int64_t>>(&D::padding_id), Is<Sharding>(&D::sharding),
               Is<Initializer>(&D::init), Is<uint64_t>(&D::seed), Is<optional<Keys>>(&D::keys),
               Is<optional<int64_t>>(&D::gpu_budget_bytes)));
  Check(D{} == D{"", 0, 0, {}, DType::kFloat32, {}, Sharding::kAuto, {}, 0, {}, {}});
  const D keyed{.keys = Keys{.capacity = 5}};
  Check(keyed.most_rows() == 5 && keyed.may_refuse() && !D{}.may_refuse());

  const auto named = [](const char* name, const string& wanted) { return name == wanted; };
  Check(named(NameOf(DType::kBFloat16), "bfloat16") && named(NameOf(Sharding::kRows), "rows"));
  Check(named(NameOf(WhenFull::kEvictLeastRecent), "evict_least_recent"));
  Check(named(NameOf(Kind::kRowwiseAdagrad), "rowwise_adagrad"));
}

void CheckViews() {
  using M = MatrixView;
  Check(Begins(M{}, Is<void*>(&M::data), Is<DType>(&M::dtype), Is<int64_t>(&M::rows),
               Is<int64_t>(&M::cols), Is<int64_t>(&M::row_stride), Is<int64_t>(&M::col_stride)));
  std::array<float, 6> values{};
  const ConstMatrixView matrix = M{.data = values.data(), .rows = 3, .cols = 2};
  Check(matrix.dtype == DType::kFloat32 && matrix.row_stride == 2 && matrix.col_stride == 1);
  Check(matrix.bytes() == 24 && matrix.Row(1) == &values[2]);
  Check(matrix.Rows(2, 1).data == &values[4] && matrix.Rows(2, 1).rows == 1);

  const std::array<int32_t, 3> narrow = {4, 5, 6}, other = {7, 8, 9};
  const std::vector<int64_t> wide = {1, 2};
  const IndexView view = narrow;
  Check(view.data() == narrow.data() && view.size() == 3 && !view.wide() && view.bytes() == 12);
  Check(view.Slice(1, 2)[0] == 5 && view.At(other.data())[2] == 9 && IndexView().empty());
  Check(IndexView(narrow.data(), 1)[0] == 4 && IndexView(wide.data(), 2)[1] == 2);
  Check(IndexView(wide).wide() && IndexView(std::span(wide)).size() == 2);

  Check(Begins(Rows{}, Is<optional<M>>(&Rows::weights), Is<optional<M>>(&Rows::accumulator),
               Is<optional<M>>(&Rows::exp_avg), Is<optional<M>>(&Rows::exp_avg_sq)));
  Check(Begins(Device{}, Is<int>(&Device::gpu), Is<uintptr_t>(&Device::stream)));
  Check(Device{}.gpu == kHost && Device{}.stream == 0);

  const Input input;
  Check(Begins(input, Is<IndexView>(&Input::ids), Is<IndexView>(&Input::offsets),
               Is<Pooling>(&Input::pooling), Is<std::span<const float>>(&Input::per_sample_weights),
               Is<bool>(&Input::scale_grad_by_freq), Is<optional<bool>>(&Input::by_rows)));
  Check(input.pooling == Pooling::kNone && !input.scale_grad_by_freq && !input.by_rows);
  static_assert(requires(const Table& table) { Feature{table, input}; });
  Check(Is<Table>(&Feature::table) != nullptr && Is<Input>(&Feature::input) != nullptr);
}

void CheckConnectionOptions() {
  using C = Credentials;
  Check(Begins(C{}, Is<string>(&C::tls_ca_file), Is<string>(&C::tls_cert_file),
               Is<string>(&C::tls_key_file), Is<string>(&C::tls_server_name),
               Is<string>(&C::token_file)));
  setenv("EMBEDSHARD_TOKEN_FILE", "token", 1);
  Check(C::FromEnvironment().token_file == "token" && C{}.token_file.empty());
  Check(FleetOptions{}.credentials.token_file == "token");
  unsetenv("EMBEDSHARD_TOKEN_FILE");

  using F = FleetOptions;
  const F usual;
  Check(Begins(usual, Is<string>(&F::addresses), Is<C>(&F::credentials),
               Is<milliseconds>(&F::connect_timeout), Is<milliseconds>(&F::timeout),
               Is<milliseconds>(&F::retry_timeout), Is<milliseconds>(&F::keepalive),
               Is<optional<DType>>(&F::wire_dtype), Is<int>(&F::connections),
               Is<bool>(&F::share_memory), Is<bool>(&F::tune_allocator), Is<int>(&F::cpu_threads),
               Is<std::function<bool()>>(&F::interrupted)));
  Check(usual.addresses.empty() && usual.connect_timeout == 10s && usual.timeout == 60s);
  Check(usual.retry_timeout == 5min && usual.keepalive == 30s && !usual.wire_dtype);
  Check(usual.connections == 8 && usual.share_memory && usual.cpu_threads == 0);
  Check(usual.tune_allocator && !usual.interrupted);
}

void CheckUpdateOptions() {
  using U = UpdateOptions;
  Check(Begins(U{}, Is<ByName<float>>(&U::lr), Is<Streams>(&U::streams)));

  using W = WriterOptions;
  const W usual;
  Check(Begins(usual, Is<uint64_t>(&W::id), Is<int>(&W::rank), Is<int>(&W::world_size),
               Is<std::vector<Table>>(&W::tables), Is<string>(&W::job), Is<bool>(&W::synchronous),
               Is<optional<int64_t>>(&W::max_staleness), Is<optional<milliseconds>>(&W::timeout),
               Is<bool>(&W::accept_half_step)));
  Check(usual.id == 0 && usual.rank == 0 && usual.world_size == 1 && usual.job.empty());
  Check(usual.synchronous && !usual.max_staleness && !usual.timeout && !usual.accept_half_step);

  using S = StepOptions;
  Check(Begins(S{}, Is<ByName<float>>(&S::lr), Is<ByName<float>>(&S::gradient_scale),
               Is<Reduction>(&S::reduction), Is<bool>(&S::skip_non_finite),
               Is<Streams>(&S::streams)));
  Check(S{}.reduction == Reduction::kMean && !S{}.skip_non_finite);
  using C = CommitOptions;
  Check(Begins(C{}, Is<ByName<float>>(&C::lr), Is<ByName<float>>(&C::gradient_scale)));

  using V = SaveOptions;
  Check(Begins(V{}, Is<bool>(&V::incremental), Is<int>(&V::keep), Is<Progress>(&V::progress)));
  Check(!V{}.incremental && V{}.keep == 0 && !V{}.progress);
}

void CheckReports() {
  using R = StepResult;
  Check(Begins(R{}, Is<bool>(&R::skipped), Is<ByName<double>>(&R::squared_norms)));

  using T = TableStatus;
  Check(Begins(T{}, Is<TableDefinition>(&T::definition), Is<std::vector<int64_t>>(&T::steps),
               Is<int64_t>(&T::memory_bytes), Is<int64_t>(&T::host_memory_bytes),
               Is<int64_t>(&T::rows)));

  using C = Checkpoint;
  Check(Begins(C{}, Is<string>(&C::name), Is<int64_t>(&C::time), Is<int>(&C::shard_count),
               Is<int64_t>(&C::bytes), Is<int64_t>(&C::written_bytes), Is<int>(&C::increments),
               Is<ByName<int64_t>>(&C::steps), Is<string>(&C::damage)));

  using I = ShardInfo;
  Check(Begins(I{}, Is<int>(&I::index), Is<int>(&I::count), Is<string>(&I::version),
               Is<string>(&I::device), Is<string>(&I::description), Is<int64_t>(&I::total_bytes),
               Is<int64_t>(&I::free_bytes), Is<int64_t>(&I::tables), Is<int64_t>(&I::table_bytes),
               Is<int64_t>(&I::max_message_bytes), Is<int64_t>(&I::max_update_bytes),
               Is<int64_t>(&I::max_update_ids), Is<uint64_t>(&I::epoch), Is<bool>(&I::restored),
               Is<string>(&I::needs_restore), Is<bool>(&I::paused),
               Is<int64_t>(&I::last_checkpoint_time), Is<string>(&I::sharing_socket),
               Is<string>(&I::gpu_uuid)));
  Check(Begins(ShardStatus{"a:1", I{}}, Is<string>(&ShardStatus::address),
               Is<absl::StatusOr<I>>(&ShardStatus::info)));

  using S = Statistics;
  Check(Begins(S{}, Is<int64_t>(&S::sent_bytes), Is<int64_t>(&S::received_bytes),
               Is<int64_t>(&S::shared_bytes), Is<int64_t>(&S::retries),
               Is<double>(&S::route_seconds), Is<double>(&S::upload_seconds),
               Is<double>(&S::call_seconds), Is<double>(&S::download_seconds),
               Is<double>(&S::combine_seconds), Is<double>(&S::shard_queue_seconds),
               Is<double>(&S::shard_check_seconds), Is<double>(&S::shard_kernel_seconds)));
  S sum{.retries = 1};
  Check((sum += S{.retries = 2}).retries == 3);
}

}  // namespace

void CheckTypes() {
  CheckOptimizers();
  CheckDefinitions();
  CheckViews();
  CheckConnectionOptions();
  CheckUpdateOptions();
  CheckReports();
}
