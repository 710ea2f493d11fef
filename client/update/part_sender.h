#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/session/session.h"
#include "client/update/update_messages.h"
#include "embedshard/client/writer.h"

namespace embedshard::client {

// Numbers one rank's parts, sends each to every shard, and checks that the shards stay in step. One
// thread at a time may call it, and the session must outlive it.
class PartSender {
 public:
  using Kind = v1::PartRequest::Kind;

  struct Reply {
    bool staged = false;
    StepResult result;
  };

  // Opens the rank on every shard, and heals what earlier writers have left.
  static absl::StatusOr<PartSender> Open(Session& session, const WriterOptions& options);

  // Sends one update or write of a writer that is alone. `may_refuse` is as for Apply.
  static absl::Status SendAlone(Session& session, Kind kind, Parts parts, bool may_refuse = false);

  // Why it sends nothing more, or OK.
  const absl::Status& end() const { return end_; }
  // True if every shard stages an update when only some of the ranks ask.
  bool may_stage() const { return may_stage_; }
  // For later calls; it is as in CallOptions.
  void set_interrupted(const std::function<bool()>* interrupted) { interrupted_ = interrupted; }

  // A failure that leaves end() OK has changed no row, and has left nothing staged.
  absl::StatusOr<Reply> Send(Kind kind, Parts parts);
  // On several shards, it is held by all and then committed. If one may refuse an update that
  // others could take, they also set room aside.
  absl::StatusOr<Reply> Apply(Parts parts, bool may_refuse);
  // Stages the update, and commits it once `ready` has returned.
  absl::StatusOr<Reply> StageAndCommit(Parts parts, absl::FunctionRef<void()> ready);
  absl::Status Close(bool leave);

 private:
  PartSender(Session& session, uint64_t id, int rank, std::chrono::milliseconds wait)
      : session_(&session), id_(id), rank_(rank), wait_(wait) {}

  absl::StatusOr<Reply> SendAndCommit(Kind kind, Parts parts, absl::FunctionRef<void()> ready);

  // For a lone writer that has failed: frees what these shards hold.
  void Abandon(std::span<const v1::PartResponse> replies) const;

  Session* session_;
  uint64_t id_;
  int rank_;
  std::chrono::milliseconds wait_;  // For other ranks.
  bool alone_ = false;
  bool sole_ = true;  // No other rank has a part in its updates.
  bool may_stage_ = false;
  int64_t number_ = 1;
  bool closed_ = false;
  absl::Status end_;
  const std::function<bool()>* interrupted_ = nullptr;
};

// Parts with no update.
Parts NewParts(const Session& session, const std::string& non_finite_table = "",
               const std::string& failure = "");

}  // namespace embedshard::client
