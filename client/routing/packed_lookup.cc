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

// Any batches, as a lookup of their separate features.
class UnpackedLookup : public Lookup {
 public:
  UnpackedLookup(Connection& connection, std::span<const Batch> batches)
      : Lookup(connection, *batches[0]->workspace) {
    const std::shared_ptr<Routing> routing = NewRouting(*session_, workspace());
    for (const Batch& batch : batches) saved_.push_back(StandIn(batch, routing));
  }

  absl::Status Unpack(std::span<const DType> dtypes, bool save) {
    Routes members;
    std::vector<DType> types;
    for (int call = 0; call < std::ssize(saved_); ++call) {
      Route& packed = *saved_[call];
      packed.routing->memory.push_back(packed.batch->payload.block);
      packed.members = packed.batch->BeginRoutes(packed.routing);
      for (const std::shared_ptr<Route>& member : packed.members) member->call = call;
      members.insert(members.end(), packed.members.begin(), packed.members.end());
      types.resize(members.size(), dtypes[call]);
    }
    return BeginWith(std::move(members), types, save);
  }

  absl::Status CheckOutputs(std::span<const MatrixView> outputs) const override {
    ES_RETURN_IF_ERROR(CheckCounts(saved_.size(), outputs.size(), "outputs"));
    for (size_t i = 0; i < saved_.size(); ++i) {
      const CheckedBatch& batch = *saved_[i]->batch;
      ES_RETURN_IF_ERROR(CheckOutput(outputs[i], batch.rows, batch.packing->width));
    }
    return absl::OkStatus();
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

 protected:
  Routes saved_;
};

// One batch, which goes to the one shard as it is. Nothing here is done for each feature, unless a
// resize comes in the way.
class WholeLookup final : public UnpackedLookup {
 public:
  WholeLookup(Connection& connection, const Batch& batch, DType dtype, bool save)
      : UnpackedLookup(connection, {&batch, 1}),
        batch_(*batch),
        save_(save),
        shape_{nullptr, dtype, batch->rows, batch->packing->width} {
    v1::PackedFeatures& message = *requests_[0].mutable_packed() = batch_.message;
    message.set_output_dtype(wire::Encode(dtype));
    message.mutable_id_counts()->Reserve(batch_.packing->keys);
    for (const kernels::KeySummary& key : *batch_.summaries) message.add_id_counts(key.ids);
    if (save) session_->context().WantTickets(requests_);
  }

  // False if the fleet has been resized since the batch was packed.
  bool IsPossible() const { return session_->SendsPacked(workspace()); }

  absl::Status CheckSizes() const {
    ES_RETURN_IF_ERROR(session_->CheckSize(0, shape_.bytes(), "reply from"));
    return session_->CheckSize(0, batch_.payload.size, "request to");
  }

  absl::Status Finish(std::span<const MatrixView> outputs, uintptr_t stream) override {
    if (unpacked()) return UnpackedLookup::Finish(outputs, stream);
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
    session_->transport().Count(statistics);
    return absl::OkStatus();
  }

  absl::Status FetchInto(std::span<const MatrixView> outputs, uintptr_t stream) override {
    if (unpacked()) return UnpackedLookup::FetchInto(outputs, stream);
    std::vector<ShardCall> calls = Calls();
    wire::Shortcut& shortcut = calls[0].shortcut;
    if (shape_.rows > 0 && IsDense(outputs[0]) && session_->transport().HandsOver(workspace())) {
      shortcut.reply_room = {CallersMemory(outputs[0].data, shape_.bytes(), workspace()),
                             wire::Aligned(shape_.bytes())};
      shortcut.stream = stream;
    }
    Exchange(calls, nullptr);
    if (session_->transport().HasOutdated(calls)) return UnpackedLookup::FetchInto(outputs, stream);
    ES_RETURN_IF_ERROR(calls[0].status);
    ES_RETURN_IF_ERROR(Receive(calls));
    return Finish(outputs, stream);
  }

 private:
  bool unpacked() const { return !saved_[0]->members.empty(); }

  absl::Status Reroute() override {
    return unpacked() ? Lookup::Reroute() : Unpack({&shape_.dtype, 1}, save_);
  }
  // True if it is laid out as the reply is.
  bool IsDense(const MatrixView& output) const {
    return output.dtype == shape_.dtype && (output.rows == 1 || output.row_stride == output.cols);
  }

  std::vector<ShardCall> Calls() override {
    if (unpacked()) return Lookup::Calls();
    const auto define = [this](ShardCall& /*call*/) {
      *requests_[0].mutable_packed()->mutable_definition() = batch_.packing->message;
    };
    std::vector<ShardCall> calls;
    calls.push_back({requests_.data(),
                     replies_.data(),
                     batch_.payload,
                     wire::Aligned(shape_.bytes()),
                     define,
                     {.summaries = batch_.summaries, .id_limits = batch_.id_limits}});
    if (!batch_.packing->sent.exchange(true)) define(calls[0]);
    return calls;
  }

  absl::Status Receive(std::span<ShardCall> calls) override {
    if (unpacked()) return Lookup::Receive(calls);
    const v1::LookupResponse& reply = replies_[0];
    if (reply.outputs_size() != 1) {
      return absl::InternalError(absl::StrCat(session_->transport().label(0), " sent ",
                                              reply.outputs_size(), " outputs for a packed batch"));
    }
    saved_[0]->routing->tickets[0] = reply.ticket();
    received_ = std::move(calls[0].reply_payload);
    return absl::OkStatus();
  }

  const CheckedBatch& batch_;
  const bool save_;
  const MatrixView shape_;
  wire::Payload received_;
};

}  // namespace

kernels::Loan CallersMemory(const void* data, int64_t bytes, Workspace& workspace) {
  auto block = std::make_shared<kernels::Block>();
  block->buffer = {const_cast<void*>(data), static_cast<size_t>(bytes), [](void* /*data*/) {}};
  block->on_host = workspace.gpu() == kHost;
  return block;
}

absl::StatusOr<std::unique_ptr<PendingLookup>> BeginPackedLookup(Connection& connection,
                                                                 std::span<const Batch> batches,
                                                                 std::span<const DType> dtypes,
                                                                 bool save) {
  ES_RETURN_IF_ERROR(CheckCounts(batches.size(), dtypes.size(), "outputs"));
  for (const Batch& batch : batches) {
    if (&batch->packing->connection() != &connection || batch->workspace != batches[0]->workspace) {
      return absl::InvalidArgumentError("the batches must be from this Fleet, and on one device");
    }
  }
  if (batches.size() == 1 && batches[0]->goes_packed) {
    auto whole = std::make_unique<WholeLookup>(connection, batches[0], dtypes[0], save);
    if (whole->IsPossible()) {
      ES_RETURN_IF_ERROR(whole->CheckSizes());
      return whole;
    }
  }
  auto lookup = std::make_unique<UnpackedLookup>(connection, batches);
  ES_RETURN_IF_ERROR(lookup->Unpack(dtypes, save));
  return lookup;
}

}  // namespace embedshard::client
