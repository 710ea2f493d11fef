#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/session/connection.h"
#include "client/update/update_messages.h"
#include "embedshard/client/writer.h"

namespace embedshard::client {

// Numbers one rank's parts, sends each to every shard, and checks that the shards stay in step. One
// thread at a time may call it, and the connection must outlive it. It follows resizes.
class PartSender {
 public:
  using Kind = v1::PartRequest::Kind;

  struct Reply {
    bool staged = false;
    StepResult result;
  };

  // Opens the rank on every shard, and heals what earlier writers have left.
  static absl::StatusOr<PartSender> Open(Connection& connection, const WriterOptions& options);

  // Sends one update or write of a writer that is alone. `may_refuse` is as for Apply. After a
  // resize, a write is ABORTED.
  static absl::Status SendAlone(Connection& connection, Kind kind, Parts parts,
                                bool may_refuse = false);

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
  PartSender(Connection& connection, uint64_t id, int rank, std::chrono::milliseconds wait)
      : connection_(&connection), id_(id), rank_(rank), wait_(wait) {}

  struct Exchanged {
    std::vector<v1::PartResponse> replies;
    std::vector<ShardCall> calls;
    bool holds = false;
    bool rides = false;
  };

  // One round trip, in the parts' own session.
  absl::StatusOr<Exchanged> Exchange(Kind kind, Parts& parts) const;
  // As many as it takes to meet no resize.
  absl::StatusOr<Exchanged> Deliver(Kind kind, Parts& parts) const;

  absl::StatusOr<Reply> SendAndCommit(Kind kind, Parts parts, absl::FunctionRef<void()> ready);

  // For a lone writer that has failed: frees what these shards hold.
  void Abandon(const Session& session, std::span<const v1::PartResponse> replies) const;

  Connection* connection_;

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
Parts NewParts(Session& session, const std::string& non_finite_table = "",
               const std::string& failure = "");

}  // namespace embedshard::client
