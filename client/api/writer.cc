#include "embedshard/client/writer.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <type_traits>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/transport/fork.h"
#include "client/update/packed_update.h"
#include "client/update/part_sender.h"
#include "client/update/table_values.h"

namespace embedshard {
namespace {

using client::Parts;
using client::PartSender;
using client::Pipeline;
using Kind = v1::PartRequest::Kind;

v1::PartRequest::Reduction Encode(Reduction reduction) {
  if (reduction == Reduction::kSum) return v1::PartRequest::SUM;
  return reduction == Reduction::kMean ? v1::PartRequest::MEAN : v1::PartRequest::MEAN_OF_ACTIVE;
}

}  // namespace

class Writer::State {
 public:
  enum class Mode : uint8_t { kStep, kBeginStep, kStage };

  State(std::shared_ptr<client::Connection> connection, PartSender sender,
        const WriterOptions& options)
      : connection_(std::move(connection)),
        context_(connection_->context()),
        sender_(std::move(sender)),
        ranks_(options.synchronous ? options.world_size : 1),
        lone_rank_(options.world_size == 1),
        tables_(options.tables),
        handles_(options.tables) {}

  ~State() {
    const absl::Status status = begun_ ? Pipeline::Collect(*begun_, nullptr) : absl::OkStatus();
    if (!status.ok())
      absl::FPrintF(stderr, "embedshard: a step has failed: %s\n", status.message());
  }

  bool staged() const { return staged_; }

  // Runs one of the methods below, after any step that has been begun, unless another is running.
  template <typename Call>
  std::invoke_result_t<Call> Alone(Call call) {
    ES_RETURN_IF_ERROR(client::CheckNotForked());
    if (busy_.exchange(true)) {
      return absl::FailedPreconditionError("another call on this writer is under way");
    }
    const absl::Cleanup done = [&] { busy_ = false; };
    if (begun_) ES_RETURN_IF_ERROR(Pipeline::Collect(*begun_, context_.options().interrupted));
    begun_ = nullptr;
    return call();
  }

  absl::StatusOr<StepResult> Update(Mode mode, std::span<const SavedFeature> features,
                                    std::span<const ConstMatrixView> gradients,
                                    const StepOptions& options) {
    ES_RETURN_IF_ERROR(sender_.end());
    client::UpdateMessages update;
    // With other ranks, a part may wait for long, and the caller must be free to give up.
    const bool may_lend = lone_rank_ && mode != Mode::kBeginStep;
    const absl::Status encoded = EncodeUpdate(
        *connection_->session(), features, gradients,
        {options.streams, ranks_, options.known_finite, may_lend, options.in_stream_order}, update);
    const auto finite = [](float scale) { return std::isfinite(scale); };
    if (options.skip_non_finite &&
        (!update.non_finite_table.empty() ||
         !std::ranges::all_of(options.gradient_scale, finite,
                              [](const auto& entry) { return entry.second; }) ||
         !std::ranges::all_of(options.gradient_scale_by_place, finite))) {
      return Skip(update.non_finite_table);
    }
    const absl::StatusOr<client::TableValues> values =
        encoded.ok() ? tables_.Resolve(update.tables, options) : encoded;
    if (!values.ok()) return Refuse(values.status(), update.non_finite_table);

    for (Parts::ForShard& part : update.parts.shards) {
      client::SetValues(values->lr, values->scale, *part.message.mutable_update());
      part.message.set_reduction(Encode(options.reduction));
      part.message.set_want_norms(mode == Mode::kStage);
      part.message.set_may_stage(mode != Mode::kStage && sender_.may_stage());
    }
    const bool stage =
        MayRefuse() || (update.may_lack_room && (ranks_ == 1 || sender_.may_stage()));
    if (mode == Mode::kStage) return Send(v1::PartRequest::STAGE, std::move(update.parts));
    update.parts.ride = context_.TakeRide();
    if (mode == Mode::kBeginStep) return Begin(std::move(update.parts), stage);
    ES_RETURN_IF_ERROR(AwaitPrefetches());
    return Stepped(Note(sender_.Apply(std::move(update.parts), stage)));
  }

  absl::StatusOr<StepResult> Commit(const CommitOptions& options) {
    ES_RETURN_IF_ERROR(sender_.end());
    const absl::Status status = tables_.Check(options.lr, options.gradient_scale);
    if (!status.ok()) return Refuse(status);
    v1::UpdateRequest update;
    for (const auto& [name, norm] : last_.squared_norms) {
      update.add_tables()->mutable_table()->set_name(name);
    }
    client::SetValues(options.lr, options.gradient_scale, update);
    Parts parts = NewParts(*connection_->session());
    for (Parts::ForShard& part : parts.shards) *part.message.mutable_update() = update;
    return Send(v1::PartRequest::COMMIT, std::move(parts));
  }

  absl::StatusOr<StepResult> Skip(const std::string& non_finite_table) {
    return Send(v1::PartRequest::SKIP, NewParts(*connection_->session(), non_finite_table));
  }

  absl::Status Fail(const std::string& reason, const std::string& non_finite_table = "") {
    // Being refused is what was asked for.
    Note(sender_.Send(v1::PartRequest::FAIL,
                      NewParts(*connection_->session(), non_finite_table, reason)))
        .IgnoreError();
    return sender_.end();
  }

  absl::Status Close(bool leave) {
    staged_ = false;
    return sender_.Close(leave);
  }

 private:
  bool MayRefuse() {
    if (const int64_t now = context_.redefinitions(); std::exchange(redefinitions_, now) != now) {
      may_refuse_ = std::ranges::any_of(
          handles_, [](const Table& table) { return table.definition().may_refuse(); });
    }
    return may_refuse_;
  }

  absl::Status AwaitPrefetches() {
    return context_.pipeline().AwaitAll(Pipeline::Kind::kLookup, context_.options().interrupted);
  }

  absl::StatusOr<StepResult> Note(const absl::StatusOr<PartSender::Reply>& reply) {
    staged_ = reply.ok() && reply->staged;
    last_ = reply.ok() ? reply->result : StepResult();
    ES_RETURN_IF_ERROR(reply.status());
    return last_;
  }

  absl::StatusOr<StepResult> Send(Kind kind, Parts parts) {
    if (kind != v1::PartRequest::STAGE) parts.ride = context_.TakeRide();
    ES_RETURN_IF_ERROR(AwaitPrefetches());
    return Stepped(Note(sender_.Send(kind, std::move(parts))));
  }

  absl::StatusOr<StepResult> Stepped(absl::StatusOr<StepResult> result) const {
    if (!staged_) context_.NoteStep();
    return result;
  }

  // True if the update should cross the wire while a prefetch's rows still come the other way.
  bool IsWorthStagingEarly(const Parts& parts) const {
    constexpr int64_t kLeastBytes = int64_t{1} << 20;  // Fewer take less than the commit does.
    int64_t bytes = 0;
    for (const Parts::ForShard& part : parts.shards) bytes += part.payload.size;
    return bytes >= kLeastBytes && (ranks_ == 1 || sender_.may_stage()) &&
           !parts.session->transport().SharesDevice(*parts.workspace);
  }

  StepResult Begin(Parts parts, bool stage) {
    const auto held = std::make_shared<Parts>(std::move(parts));
    const auto send = [this, held, stage](const Pipeline::Turn& turn) {
      const std::function<bool()> never;
      sender_.set_interrupted(&never);
      const bool early = !turn.has_come() && IsWorthStagingEarly(*held);
      if (!early) turn.Await();
      const absl::Status status =
          Note(early ? sender_.StageAndCommit(std::move(*held), [&] { turn.Await(); })
                     : sender_.Apply(std::move(*held), stage))
              .status();
      sender_.set_interrupted(nullptr);
      return status;
    };
    begun_ = context_.pipeline().StartAtOnce(Pipeline::Kind::kStep, send);
    context_.NoteStep();
    return {};
  }

  // Tells the other ranks of this one's bad input. If that fails too, the next call says so.
  absl::Status Refuse(const absl::Status& error, const std::string& non_finite_table = "") {
    Fail(std::string(error.message()), non_finite_table).IgnoreError();
    return error;
  }

  const std::shared_ptr<client::Connection> connection_;
  client::Context& context_;
  PartSender sender_;
  const int ranks_;  // Whose parts make one update.
  const bool lone_rank_;
  client::OwnTables tables_;
  const std::vector<Table> handles_;
  bool may_refuse_ = false;
  int64_t redefinitions_ = -1;  // As of that.
  Pipeline::Handle begun_;      // While it runs, it alone uses the sender.
  StepResult last_;
  std::atomic<bool> staged_ = false;
  std::atomic<bool> busy_ = false;
};

uint64_t NewWriterId() { return NewRandomName(); }

absl::StatusOr<Writer> Writer::Open(const Fleet& fleet, const WriterOptions& options) {
  ES_ASSIGN_OR_RETURN(PartSender sender, PartSender::Open(*fleet.connection_, options));
  return Writer(std::shared_ptr<State>(new State(fleet.connection_, std::move(sender), options),
                                       client::DeleteUnlessForked<State>));
}

absl::StatusOr<StepResult> Writer::Step(std::span<const SavedFeature> features,
                                        std::span<const ConstMatrixView> gradients,
                                        const StepOptions& options) const {
  return state_->Alone(
      [&] { return state_->Update(State::Mode::kStep, features, gradients, options); });
}

absl::Status Writer::BeginStep(std::span<const SavedFeature> features,
                               std::span<const ConstMatrixView> gradients,
                               const StepOptions& options) const {
  return state_->Alone([&] {
    return state_->Update(State::Mode::kBeginStep, features, gradients, options).status();
  });
}

absl::Status Writer::Wait() const { return state_->Alone(absl::OkStatus); }

absl::StatusOr<StepResult> Writer::Stage(std::span<const SavedFeature> features,
                                         std::span<const ConstMatrixView> gradients,
                                         const StepOptions& options) const {
  return state_->Alone(
      [&] { return state_->Update(State::Mode::kStage, features, gradients, options); });
}

absl::StatusOr<StepResult> Writer::Commit(const CommitOptions& options) const {
  return state_->Alone([&] { return state_->Commit(options); });
}

absl::Status Writer::Skip() const {
  return state_->Alone([&] { return state_->Skip("").status(); });
}

absl::Status Writer::Fail(const std::string& reason) const {
  return state_->Alone([&] { return state_->Fail(reason); });
}

absl::Status Writer::Close() const {
  return state_->Alone([&] { return state_->Close(/*leave=*/false); });
}

absl::Status Writer::Leave() const {
  return state_->Alone([&] { return state_->Close(/*leave=*/true); });
}

bool Writer::staged() const { return state_->staged(); }

}  // namespace embedshard
