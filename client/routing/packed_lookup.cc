#include "client/routing/packed_lookup.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/routing/lookup.h"
#include "wire/limits.h"

namespace embedshard::client {
namespace {

using Batch = std::shared_ptr<const CheckedBatch>;

std::shared_ptr<Route> StandIn(const Batch& batch, std::shared_ptr<Routing> routing) {
  return std::make_shared<Route>(Route{
      .table = batch->packing->features[0].table, .routing = std::move(routing), .batch = batch});
}

absl::Status CheckAll(std::span<const std::shared_ptr<Route>> saved,
                      std::span<const MatrixView> outputs) {
  ES_RETURN_IF_ERROR(CheckCounts(saved.size(), outputs.size(), "outputs"));
  for (size_t i = 0; i < saved.size(); ++i) {
    const CheckedBatch& batch = *saved[i]->batch;
    ES_RETURN_IF_ERROR(CheckOutput(outputs[i], batch.rows, batch.packing->width));
  }
  return absl::OkStatus();
}

// One batch, which goes to the one shard as it is. Nothing here is done for each feature.
class WholeLookup final : public PendingLookup {
 public:
  WholeLookup(Session& session, const Batch& batch, DType dtype, bool save)
      : PendingLookup(session),
        batch_(*batch),
        saved_(StandIn(batch, NewRouting(session, *batch->workspace))),
        shape_{nullptr, dtype, batch->rows, batch->packing->width} {
    v1::PackedFeatures& message = *requests_[0].mutable_packed() = batch_.message;
    message.set_output_dtype(wire::Encode(dtype));
    message.mutable_id_counts()->Reserve(batch_.packing->keys);
    for (const kernels::KeySummary& key : *batch_.summaries) message.add_id_counts(key.ids);
    if (save) session.WantTickets(requests_);
  }

  absl::Status CheckSizes() const {
    ES_RETURN_IF_ERROR(session_.CheckSize(0, shape_.bytes(), "reply from"));
    return session_.CheckSize(0, batch_.payload.size, "request to");
  }

  absl::Status CheckOutputs(std::span<const MatrixView> outputs) const override {
    return CheckAll({&saved_, 1}, outputs);
  }

  absl::Status Finish(std::span<const MatrixView> outputs, uintptr_t stream) override {
    const wire::Payload payload = std::move(received_);
    if (shape_.rows == 0 || payload.data() == outputs[0].data) return absl::OkStatus();
    MatrixView from = shape_;
    from.data = payload.data();
    Statistics statistics;
    ES_RETURN_IF_ERROR(workspace().Run(stream, [&](wire::Work& work) {
      const Stopwatch combining(statistics.combine_seconds);
      const MatrixView& to = outputs[0];
      ES_RETURN_IF_ERROR(IsDense(to) ? work.backend().Copy(from.data, to.data, to.bytes())
                                     : work.backend().CopyRows({{{from, to}}}));
      return work.backend().Wait();
    }));
    session_.transport().Count(statistics);
    return absl::OkStatus();
  }

  absl::Status FetchInto(std::span<const MatrixView> outputs, uintptr_t stream) override {
    std::vector<ShardCall> calls = Calls();
    wire::Shortcut& shortcut = calls[0].shortcut;
    if (shape_.rows > 0 && IsDense(outputs[0]) && session_.transport().HandsOver(workspace())) {
      shortcut.reply_room = {CallersMemory(outputs[0].data, shape_.bytes(), workspace()),
                             wire::Aligned(shape_.bytes())};
      shortcut.stream = stream;
    }
    Exchange(calls, nullptr);
    ES_RETURN_IF_ERROR(calls[0].status);
    ES_RETURN_IF_ERROR(Receive(calls));
    return Finish(outputs, stream);
  }

  std::vector<SavedFeature> saved() const override { return {saved_}; }
  Workspace& workspace() const override { return *batch_.workspace; }

 private:
  // True if it is laid out as the reply is.
  bool IsDense(const MatrixView& output) const {
    return output.dtype == shape_.dtype && (output.rows == 1 || output.row_stride == output.cols);
  }

  std::vector<ShardCall> Calls() override {
    const auto define = [this](ShardCall& /*call*/) {
      *requests_[0].mutable_packed()->mutable_definition() = batch_.packing->message;
    };
    std::vector<ShardCall> calls;
    calls.push_back({requests_.data(),
                     replies_.data(),
                     batch_.payload,
                     wire::Aligned(shape_.bytes()),
                     define,
                     {.summaries = batch_.summaries}});
    if (!batch_.packing->sent.exchange(true)) define(calls[0]);
    return calls;
  }

  absl::Status Receive(std::span<ShardCall> calls) override {
    const v1::LookupResponse& reply = replies_[0];
    if (reply.outputs_size() != 1) {
      return absl::InternalError(absl::StrCat(session_.transport().label(0), " sent ",
                                              reply.outputs_size(), " outputs for a packed batch"));
    }
    saved_->routing->tickets[0] = reply.ticket();
    received_ = std::move(calls[0].reply_payload);
    return absl::OkStatus();
  }

  const CheckedBatch& batch_;
  const std::shared_ptr<Route> saved_;
  const MatrixView shape_;
  wire::Payload received_;
};

// Any batches, as a lookup of their separate features.
class UnpackedLookup final : public Lookup {
 public:
  UnpackedLookup(Session& session, Workspace& workspace, Routes saved)
      : Lookup(session, workspace), saved_(std::move(saved)) {}

  absl::Status CheckOutputs(std::span<const MatrixView> outputs) const override {
    return CheckAll(saved_, outputs);
  }

  absl::Status Finish(std::span<const MatrixView> outputs, uintptr_t stream) override {
    std::vector<MatrixView> slices;
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::ranges::copy(CheckedBatch::Slice(outputs[i], saved_[i]->members),
                        std::back_inserter(slices));
    }
    return Lookup::Finish(slices, stream);
  }

  std::vector<SavedFeature> saved() const override { return {saved_.begin(), saved_.end()}; }

 private:
  const Routes saved_;
};

}  // namespace

kernels::Loan CallersMemory(const void* data, int64_t bytes, Workspace& workspace) {
  auto block = std::make_shared<kernels::Block>();
  block->buffer = {const_cast<void*>(data), static_cast<size_t>(bytes), [](void* /*data*/) {}};
  block->on_host = workspace.gpu() == kHost;
  return block;
}

absl::StatusOr<std::unique_ptr<PendingLookup>> BeginPackedLookup(Session& session,
                                                                 std::span<const Batch> batches,
                                                                 std::span<const DType> dtypes,
                                                                 bool save) {
  ES_RETURN_IF_ERROR(CheckCounts(batches.size(), dtypes.size(), "outputs"));
  for (const Batch& batch : batches) {
    if (&batch->packing->session() != &session || batch->workspace != batches[0]->workspace) {
      return absl::InvalidArgumentError("the batches must be from this Fleet, and on one device");
    }
  }
  if (batches.size() == 1 && batches[0]->goes_packed) {
    auto whole = std::make_unique<WholeLookup>(session, batches[0], dtypes[0], save);
    ES_RETURN_IF_ERROR(whole->CheckSizes());
    return whole;
  }

  const std::shared_ptr<Routing> routing = NewRouting(session, *batches[0]->workspace);
  Routes saved;
  Routes members;
  std::vector<DType> types;
  for (const Batch& batch : batches) {
    const auto call = static_cast<int>(saved.size());
    routing->memory.push_back(batch->payload.block);
    Route& packed = *saved.emplace_back(StandIn(batch, routing));
    packed.members = batch->BeginRoutes(routing);
    for (const std::shared_ptr<Route>& member : packed.members) member->call = call;
    members.insert(members.end(), packed.members.begin(), packed.members.end());
    types.resize(members.size(), dtypes[call]);
  }
  auto lookup = std::make_unique<UnpackedLookup>(session, *routing->workspace, std::move(saved));
  ES_RETURN_IF_ERROR(lookup->BeginWith(std::move(members), types, save));
  return lookup;
}

}  // namespace embedshard::client
