#include "embedshard/client/fleet.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/admin/catalog.h"
#include "client/admin/coordinator.h"
#include "client/admin/half_steps.h"
#include "client/admin/replicas.h"
#include "client/admin/resize.h"
#include "client/admin/resize_plan.h"
#include "client/admin/save.h"
#include "client/routing/lookup.h"
#include "client/routing/packed_lookup.h"
#include "client/routing/prefetch.h"
#include "client/session/connection.h"
#include "client/transport/discovery.h"
#include "client/transport/fork.h"
#include "client/update/healing.h"
#include "client/update/packed_update.h"
#include "client/update/part_sender.h"
#include "client/update/table_values.h"
#include "table/checks.h"

namespace embedshard {
namespace {

using client::Session;

absl::Status CheckRoom(std::span<const float> result, int64_t ids) {
  if (std::ssize(result) == ids) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("got room for %d results, want one for each of %d ids", result.size(), ids));
}

absl::Status WeightGradients(const client::Route& route, const ConstMatrixView& gradient,
                             std::span<float> result, uintptr_t stream) {
  if (!route.keeps_rows || route.feature.pooling != Pooling::kSum) {
    return absl::InvalidArgumentError(
        "gradients for per_sample_weights need a lookup with sum pooling and by_rows");
  }
  ES_RETURN_IF_ERROR(
      client::CheckMatrix(gradient, route.outputs, route.definition().dim, "the gradient"));
  ES_RETURN_IF_ERROR(CheckRoom(result, route.feature.ids.size()));
  if (result.empty()) return absl::OkStatus();
  return route.routing->workspace->Run(stream, [&](wire::Work& work) {
    const kernels::TableView table = route.LocalTable(route.rows);
    float* const results = result.data();
    return work.backend().IdWeightGradients({{&table, 1}, {&route.feature, 1}}, {&gradient, 1},
                                            {&results, 1});
  });
}

absl::Status PackedWeightGradients(const client::Route& packed, const ConstMatrixView& gradient,
                                   std::span<float> result, uintptr_t stream) {
  const client::CheckedBatch& batch = *packed.batch;
  ES_RETURN_IF_ERROR(
      client::CheckMatrix(gradient, batch.rows, batch.packing->width, "the gradient"));
  ES_RETURN_IF_ERROR(CheckRoom(result, batch.check.ids.size()));
  const client::Routes members = MembersOf(packed);
  const std::vector<ConstMatrixView> slices = client::CheckedBatch::Slice(gradient, members);
  const std::vector<int64_t> starts = StartsOf(batch);
  for (size_t f = 0; f < members.size(); ++f) {
    const std::span<float> own =
        result.subspan(starts[batch.packing->features[f].key], members[f]->feature.ids.size());
    ES_RETURN_IF_ERROR(
        InTable(members[f]->table.name(), WeightGradients(*members[f], slices[f], own, stream)));
  }
  return absl::OkStatus();
}

std::vector<DType> TypesOf(std::span<const MatrixView> outputs) {
  std::vector<DType> dtypes;
  for (const MatrixView& output : outputs) dtypes.push_back(output.dtype);
  return dtypes;
}

auto BeginLookup(client::Connection& connection, std::span<const Feature> features,
                 std::span<const DType> dtypes, Device device, bool save) {
  return connection.Rechecking(
      [&] { return client::Lookup::Begin(connection, features, dtypes, device, save); });
}

absl::Status Complete(const Session& session, client::PendingLookup& lookup,
                      std::span<const MatrixView> outputs, std::vector<SavedFeature>* saved,
                      uintptr_t stream) {
  ES_RETURN_IF_ERROR(lookup.CheckOutputs(outputs));
  ES_RETURN_IF_ERROR(session.CatchUp());
  ES_RETURN_IF_ERROR(lookup.FetchInto(outputs, stream));
  if (saved != nullptr) *saved = lookup.saved();
  return absl::OkStatus();
}

absl::Status CheckLearningRates(const UpdateOptions& options, const client::TableList& tables) {
  for (const auto& [name, lr] : options.lr) {
    ES_RETURN_IF_ERROR(InTable(name, CheckLearningRate(lr)));
    if (!tables.Has(name)) {
      return InTable(name, absl::InvalidArgumentError("it has a learning rate but no feature"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Prefetched::Finish(std::span<const MatrixView> outputs,
                                std::vector<SavedFeature>* saved, uintptr_t stream) const {
  return state_->Finish(outputs, saved, stream, /*in_stream_order=*/false);
}

absl::Status Prefetched::FinishInStreamOrder(std::span<const MatrixView> outputs,
                                             std::vector<SavedFeature>* saved,
                                             uintptr_t stream) const {
  return state_->Finish(outputs, saved, stream, /*in_stream_order=*/true);
}

absl::StatusOr<Fleet> Fleet::Connect(const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(auto connection, client::Connection::Open(options));
  return Fleet(std::move(connection));
}

int Fleet::shard_count() const { return connection_->session()->shard_count(); }

std::vector<std::string> Fleet::addresses() const {
  std::vector<std::string> addresses;
  const std::shared_ptr<Session> session = connection_->session();
  for (int i = 0; i < session->shard_count(); ++i)
    addresses.push_back(session->transport().address(i));
  return addresses;
}

std::vector<ShardStatus> Fleet::Shards() const {
  return client::AskShards(connection_->Latest()->transport(),
                           connection_->context().options().timeout, {});
}

std::vector<std::vector<CopyStatus>> Fleet::Copies() const {
  return client::AskCopies(connection_->Latest()->transport(),
                           connection_->context().options().timeout);
}

absl::Status Fleet::Switchover(int shard) const {
  return client::Switchover(*connection_->Latest(), shard);
}

absl::Status Fleet::WaitUntilReplicated(std::chrono::milliseconds timeout) const {
  return client::WaitUntilReplicated(*connection_->Latest(), timeout);
}

absl::StatusOr<Table> Fleet::CreateTable(const TableDefinition& definition) const {
  return client::CreateTable(connection_, definition, /*step=*/0);
}

absl::StatusOr<Table> Fleet::CreateTableAtStep(const TableDefinition& definition,
                                               int64_t step) const {
  return client::CreateTable(connection_, definition, step);
}

absl::StatusOr<Table> Fleet::OpenTable(const std::string& name) const {
  return client::OpenTable(connection_, name);
}

absl::Status Fleet::DropTable(const std::string& name) const {
  return connection_->Following([&](Session& session) { return client::DropTable(session, name); });
}

absl::StatusOr<std::vector<TableStatus>> Fleet::ListTables() const {
  return connection_->Following([&](Session& session) { return client::ListTables(session); });
}

absl::Status Fleet::Lookup(std::span<const Feature> features, std::span<const MatrixView> outputs,
                           std::vector<SavedFeature>* saved, Device device) const {
  if (saved != nullptr) saved->clear();
  ES_ASSIGN_OR_RETURN(const auto lookup, BeginLookup(*connection_, features, TypesOf(outputs),
                                                     device, saved != nullptr));
  return Complete(*connection_->session(), *lookup, outputs, saved, device.stream);
}

absl::StatusOr<Prefetched> Fleet::Prefetch(std::span<const Feature> features,
                                           std::span<const DType> dtypes, Device device) const {
  ES_RETURN_IF_ERROR(connection_->session()->CheckWhole());
  ES_ASSIGN_OR_RETURN(auto lookup, BeginLookup(*connection_, features, dtypes, device, true));
  return Prefetched(client::Prefetch::Start(connection_, std::move(lookup), /*exact=*/false));
}

absl::StatusOr<Prefetched> Fleet::PrefetchExact(std::span<const Feature> features,
                                                std::span<const DType> dtypes,
                                                Device device) const {
  ES_RETURN_IF_ERROR(connection_->session()->CheckWhole());
  ES_ASSIGN_OR_RETURN(auto lookup, BeginLookup(*connection_, features, dtypes, device, true));
  return Prefetched(client::Prefetch::Start(connection_, std::move(lookup), /*exact=*/true));
}

absl::StatusOr<PackedBatch> Fleet::Pack(const Packing& packing, const Jagged& jagged,
                                        Device device) const {
  if (&packing.state_->connection() != connection_.get()) {
    return absl::InvalidArgumentError("the packing's tables are from another Fleet");
  }
  const auto check = [&] { return client::CheckedBatch::Make(packing.state_, jagged, device); };
  ES_ASSIGN_OR_RETURN(auto batch, connection_->Rechecking(check));
  return PackedBatch(std::move(batch));
}

absl::Status Fleet::LookupPacked(std::span<const PackedBatch> batches,
                                 std::span<const MatrixView> outputs,
                                 std::vector<SavedFeature>* saved, uintptr_t stream) const {
  if (batches.empty()) return Lookup({}, outputs, saved);
  if (saved != nullptr) saved->clear();
  std::vector<std::shared_ptr<const client::CheckedBatch>> checked;
  for (const PackedBatch& batch : batches) checked.push_back(batch.batch_);
  ES_ASSIGN_OR_RETURN(const auto lookup,
                      BeginPackedLookup(*connection_, checked, TypesOf(outputs), saved != nullptr));
  if (batches.size() == 1) lookup->FinishInStreamOrder();
  return Complete(*connection_->session(), *lookup, outputs, saved, stream);
}

absl::StatusOr<Prefetched> Fleet::PrefetchPacked(const PackedBatch& batch, DType dtype,
                                                 bool exact) const {
  ES_RETURN_IF_ERROR(connection_->session()->CheckWhole());
  ES_ASSIGN_OR_RETURN(auto lookup,
                      BeginPackedLookup(*connection_, {&batch.batch_, 1}, {&dtype, 1}, true));
  return Prefetched(client::Prefetch::Start(connection_, std::move(lookup), exact));
}

absl::Status Fleet::Update(std::span<const Feature> features,
                           std::span<const ConstMatrixView> gradients, const UpdateOptions& options,
                           Device device) const {
  ES_RETURN_IF_ERROR(connection_->session()->CatchUp());
  const auto prepare = [&] { return client::PrepareUpdate(*connection_, features, device); };
  ES_ASSIGN_OR_RETURN(const std::vector<SavedFeature> saved, connection_->Rechecking(prepare));
  return Update(saved, gradients, {options.lr, {{device.gpu, device.stream}}});
}

absl::Status Fleet::Update(std::span<const SavedFeature> features,
                           std::span<const ConstMatrixView> gradients,
                           const UpdateOptions& options) const {
  using client::PartSender;
  ES_RETURN_IF_ERROR(connection_->session()->CatchUp());
  const std::shared_ptr<Session> session = connection_->session();
  client::UpdateMessages update;
  const absl::Status encoded = EncodeUpdate(*session, features, gradients,
                                            {.streams = options.streams, .may_lend = true}, update);
  if (!update.non_finite_table.empty()) {  // For the shards' metrics.
    PartSender::SendAlone(*connection_, v1::PartRequest::SKIP,
                          NewParts(*session, update.non_finite_table))
        .IgnoreError();
  }
  ES_RETURN_IF_ERROR(encoded);
  ES_RETURN_IF_ERROR(CheckLearningRates(options, *update.tables));
  const client::TableValues values = client::ValuesByName(*update.tables, options.lr, {});
  for (client::Parts::ForShard& part : update.parts.shards) {
    client::SetValues(values.lr, values.scale, *part.message.mutable_update());
  }
  const bool may_refuse = std::ranges::any_of(
      update.tables->tables(), [](const auto* table) { return table->definition().may_refuse(); });
  return PartSender::SendAlone(*connection_, v1::PartRequest::APPLY, std::move(update.parts),
                               may_refuse || update.may_lack_room);
}

absl::Status Fleet::PerSampleWeightGradients(const SavedFeature& feature,
                                             const ConstMatrixView& gradient,
                                             std::span<float> result, uintptr_t stream) const {
  if (feature == nullptr) return absl::InvalidArgumentError("the feature is not from a lookup");
  if (feature->batch != nullptr) return PackedWeightGradients(*feature, gradient, result, stream);
  return InTable(feature->table.name(), WeightGradients(*feature, gradient, result, stream));
}

absl::StatusOr<Checkpoint> Fleet::Save(const std::string& name, const SaveOptions& options) const {
  return client::Save(*connection_, name, options);
}

absl::StatusOr<Saving> Fleet::BeginSave(const std::string& name, const SaveOptions& options) const {
  ES_ASSIGN_OR_RETURN(client::BegunSave save, client::BeginSave(*connection_, name, options));
  return Saving(connection_, std::make_shared<client::BegunSave>(std::move(save)));
}

absl::Status Fleet::AwaitSaves() const { return client::AwaitSaves(*connection_->session()); }

bool Saving::done() const {
  return save_->task->result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

absl::StatusOr<Checkpoint> Saving::Wait() const {
  ES_RETURN_IF_ERROR(client::CheckNotForked());
  ES_RETURN_IF_ERROR(
      client::Pipeline::Collect(*save_->task, connection_->context().options().interrupted));
  ES_RETURN_IF_ERROR(save_->task->result.get());
  return *save_->checkpoint;
}

absl::Status Fleet::Heal(bool accept_half_step) const {
  ES_RETURN_IF_ERROR(connection_->session()->CatchUp());
  ES_RETURN_IF_ERROR(
      connection_->Following([](Session& session) { return client::Heal(session); }));
  return accept_half_step ? client::AcceptHalfSteps(connection_) : absl::OkStatus();
}

absl::StatusOr<Checkpoint> Fleet::Restore(const std::string& name, const Progress& progress) const {
  return connection_->Following(
      [&](Session& session) { return client::Restore(session, {name}, progress); });
}

absl::StatusOr<Checkpoint> Fleet::RestoreTables(const std::string& name,
                                                std::span<const std::string> tables,
                                                const Progress& progress) const {
  if (tables.empty())
    return absl::InvalidArgumentError("got no tables to restore, want at least one");
  return connection_->Following(
      [&](Session& session) { return client::Restore(session, {name, tables}, progress); });
}

absl::Status Fleet::Reset() const {
  return connection_->Following([&](Session& session) { return client::Reset(session); });
}
absl::Status Fleet::Refresh() const {
  return connection_->Following(
      [](Session& session) { return session.Refresh(/*restores=*/true); });
}

absl::StatusOr<std::vector<Checkpoint>> Fleet::Checkpoints() const {
  return connection_->Following([&](Session& session) { return client::ListCheckpoints(session); });
}

absl::Status Fleet::Verify(const std::string& name, const Progress& progress) const {
  return client::Verify(*connection_->Latest(), name, progress);
}

absl::Status Fleet::DeleteCheckpoint(const std::string& name) const {
  return connection_->Following(
      [&](Session& session) { return client::DeleteCheckpoint(session, name); });
}

absl::StatusOr<std::vector<TablePlacement>> Fleet::Layout() const {
  return connection_->Following(client::DescribeLayout);
}

absl::StatusOr<Resized> Fleet::Resize(const ResizeOptions& options) const {
  return client::Resize(*connection_, options);
}

int64_t Fleet::redefinitions() const { return connection_->context().redefinitions(); }

Statistics Fleet::statistics() const { return connection_->session()->transport().statistics(); }

TrainerTimes Fleet::times() const {
  TrainerTimes times = connection_->context().step_times();
  times.shards = connection_->session()->transport().shard_times();
  return times;
}

}  // namespace embedshard
