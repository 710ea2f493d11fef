#include "embedshard/client/fleet.h"

#include <algorithm>
#include <atomic>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/admin/catalog.h"
#include "client/admin/coordinator.h"
#include "client/routing/lookup.h"
#include "client/transport/discovery.h"
#include "client/transport/fork.h"
#include "client/update/part_sender.h"
#include "table/checks.h"

namespace embedshard {
namespace {

using client::Pipeline;

absl::Status WeightGradients(const client::Route& route, const ConstMatrixView& gradient,
                             std::span<float> result, uintptr_t stream) {
  if (!route.keeps_rows || route.feature.pooling != Pooling::kSum) {
    return absl::InvalidArgumentError(
        "gradients for per_sample_weights need a lookup with sum pooling and by_rows");
  }
  ES_RETURN_IF_ERROR(
      client::CheckMatrix(gradient, route.outputs, route.definition().dim, "the gradient"));
  if (std::ssize(result) != route.feature.ids.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got room for %d results, want one for each of %d ids", result.size(),
                        route.feature.ids.size()));
  }
  if (result.empty()) return absl::OkStatus();
  return route.routing->workspace->Run(stream, [&](wire::Work& work) {
    const kernels::TableView table = route.LocalTable(route.rows);
    float* const results = result.data();
    return work.backend().IdWeightGradients({{&table, 1}, {&route.feature, 1}}, {&gradient, 1},
                                            {&results, 1});
  });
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

struct Prefetched::State {
  ~State() {
    abandoned = true;
    if (task) task->result.wait();
  }

  std::shared_ptr<client::Session> session;
  std::unique_ptr<client::Lookup> lookup;
  Pipeline::Handle task;
  std::atomic<bool> abandoned = false;
  std::atomic<bool> finished = false;
};

absl::Status Prefetched::Finish(std::span<const MatrixView> outputs,
                                std::vector<SavedFeature>* saved, uintptr_t stream) const {
  ES_RETURN_IF_ERROR(client::CheckNotForked());
  if (saved != nullptr) saved->clear();
  ES_RETURN_IF_ERROR(state_->lookup->CheckOutputs(outputs));
  ES_RETURN_IF_ERROR(Pipeline::Await(*state_->task, state_->session->options().interrupted));
  ES_RETURN_IF_ERROR(state_->task->result.get());
  if (state_->finished.exchange(true)) {
    return absl::FailedPreconditionError("the prefetch has been finished before");
  }
  ES_RETURN_IF_ERROR(state_->lookup->Finish(outputs, stream));
  if (saved != nullptr) *saved = state_->lookup->saved();
  return absl::OkStatus();
}

absl::StatusOr<Fleet> Fleet::Connect(const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(std::shared_ptr<client::Session> session, client::Session::Open(options));
  return Fleet(std::move(session));
}

int Fleet::shard_count() const { return session_->shard_count(); }

std::vector<std::string> Fleet::addresses() const {
  std::vector<std::string> addresses;
  for (int i = 0; i < shard_count(); ++i) addresses.push_back(session_->transport().address(i));
  return addresses;
}

std::vector<ShardStatus> Fleet::Shards() const {
  return client::AskShards(session_->transport(), session_->options().timeout, {});
}

absl::StatusOr<Table> Fleet::CreateTable(const TableDefinition& definition) const {
  return client::CreateTable(session_, definition);
}

absl::StatusOr<Table> Fleet::OpenTable(const std::string& name) const {
  return client::OpenTable(session_, name);
}

absl::Status Fleet::DropTable(const std::string& name) const {
  return client::DropTable(*session_, name);
}

absl::StatusOr<std::vector<TableStatus>> Fleet::ListTables() const {
  return client::ListTables(*session_);
}

absl::Status Fleet::Lookup(std::span<const Feature> features, std::span<const MatrixView> outputs,
                           std::vector<SavedFeature>* saved, Device device) const {
  if (saved != nullptr) saved->clear();
  std::vector<DType> dtypes;
  for (const MatrixView& output : outputs) dtypes.push_back(output.dtype);
  ES_ASSIGN_OR_RETURN(const auto lookup,
                      client::Lookup::Begin(*session_, features, dtypes, device, saved != nullptr));
  ES_RETURN_IF_ERROR(lookup->CheckOutputs(outputs));
  ES_RETURN_IF_ERROR(session_->CatchUp());
  ES_RETURN_IF_ERROR(lookup->Fetch());
  ES_RETURN_IF_ERROR(lookup->Finish(outputs, device.stream));
  if (saved != nullptr) *saved = lookup->saved();
  return absl::OkStatus();
}

absl::StatusOr<Prefetched> Fleet::Prefetch(std::span<const Feature> features,
                                           std::span<const DType> dtypes, Device device) const {
  ES_RETURN_IF_ERROR(session_->CheckWhole());
  const std::shared_ptr<Prefetched::State> state(new Prefetched::State{session_},
                                                 client::DeleteUnlessForked<Prefetched::State>);
  ES_ASSIGN_OR_RETURN(state->lookup,
                      client::Lookup::Begin(*session_, features, dtypes, device, true));
  state->task = session_->pipeline().Start(Pipeline::Kind::kLookup, [raw = state.get()] {
    const std::function<bool()> abandoned = [raw] { return raw->abandoned.load(); };
    return raw->lookup->Fetch(&abandoned);
  });
  return Prefetched(state);
}

absl::Status Fleet::Update(std::span<const Feature> features,
                           std::span<const ConstMatrixView> gradients, const UpdateOptions& options,
                           Device device) const {
  ES_RETURN_IF_ERROR(session_->CatchUp());
  ES_ASSIGN_OR_RETURN(const std::vector<SavedFeature> saved,
                      client::PrepareUpdate(*session_, features, device));
  return Update(saved, gradients, {options.lr, {{device.gpu, device.stream}}});
}

absl::Status Fleet::Update(std::span<const SavedFeature> features,
                           std::span<const ConstMatrixView> gradients,
                           const UpdateOptions& options) const {
  using client::PartSender;
  ES_RETURN_IF_ERROR(session_->CatchUp());
  client::UpdateMessages update;
  const absl::Status encoded =
      EncodeUpdate(*session_, features, gradients, options.streams, 1, update);
  if (!update.non_finite_table.empty()) {  // For the shards' metrics.
    PartSender::SendAlone(*session_, v1::PartRequest::SKIP,
                          NewParts(*session_, update.non_finite_table))
        .IgnoreError();
  }
  ES_RETURN_IF_ERROR(encoded);
  ES_RETURN_IF_ERROR(CheckLearningRates(options, update.tables));
  for (client::Parts::ForShard& part : update.parts.shards) {
    client::SetValues(options.lr, {}, *part.message.mutable_update());
  }
  const bool may_refuse = std::ranges::any_of(
      update.tables.tables(), [](const auto* table) { return table->definition.may_refuse(); });
  return PartSender::SendAlone(*session_, v1::PartRequest::APPLY, std::move(update.parts),
                               may_refuse || update.may_lack_room);
}

absl::Status Fleet::PerSampleWeightGradients(const SavedFeature& feature,
                                             const ConstMatrixView& gradient,
                                             std::span<float> result, uintptr_t stream) const {
  if (feature == nullptr) return absl::InvalidArgumentError("the feature is not from a lookup");
  return InTable(feature->table.name(), WeightGradients(*feature, gradient, result, stream));
}

absl::StatusOr<Checkpoint> Fleet::Save(const std::string& name, const SaveOptions& options) const {
  return client::Save(*session_, name, options);
}

absl::StatusOr<Checkpoint> Fleet::Restore(const std::string& name, const Progress& progress) const {
  return client::Restore(*session_, name, progress);
}

absl::Status Fleet::Reset() const { return client::Reset(*session_); }
absl::Status Fleet::Refresh() const { return session_->Refresh(/*restores=*/true); }

absl::StatusOr<std::vector<Checkpoint>> Fleet::Checkpoints() const {
  return client::ListCheckpoints(*session_);
}

absl::Status Fleet::Verify(const std::string& name, const Progress& progress) const {
  return client::Verify(*session_, name, progress);
}

absl::Status Fleet::DeleteCheckpoint(const std::string& name) const {
  return client::DeleteCheckpoint(*session_, name);
}

Statistics Fleet::statistics() const { return session_->transport().statistics(); }

}  // namespace embedshard
