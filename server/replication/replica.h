#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/arbiter/arbiter.h"
#include "server/checkpoint/checkpointers.h"
#include "server/metrics/shard_metrics.h"
#include "server/replication/fill.h"
#include "server/replication/gossip.h"
#include "server/replication/inbox.h"
#include "server/replication/log.h"
#include "server/replication/options.h"
#include "server/replication/record.h"
#include "server/request/call.h"

namespace embedshard::server {

// This process as one of its shard's copies. Any thread may call it. A thread of its own, the
// *agent*, makes its role agree with the arbiter's record, and changes that record when a copy
// comes or goes. docs/replicas.md describes the protocol, and tests/model/ checks it.
class Replica {
 public:
  // Becomes the state's journal. All that it is given must outlive it.
  static absl::StatusOr<std::unique_ptr<Replica>> Start(ReplicaOptions options,
                                                        const std::string& checkpoint_dir,
                                                        ShardState& state,
                                                        Checkpointers& checkpointers);
  ~Replica();

  // Runs a client's call, or anything else that may change the shard, unless this copy does not
  // serve.
  absl::Status AsPrimary(absl::FunctionRef<absl::Status()> run);
  // Makes the call's reply wait until it is safe.
  void HoldReply(Exchange& exchange, bool reads);

  absl::Status Handle(const v1::GetReplicaInfoRequest& request, v1::ReplicaInfo& reply);
  absl::Status Handle(const v1::ReplicaInfo& request, v1::ReplicaInfo& reply);
  absl::Status Handle(const v1::SwitchoverRequest& request, v1::SwitchoverResponse& reply);
  // Unless this fails, it finishes the call. It never waits.
  absl::Status Append(v1::AppendRequest& request, const std::shared_ptr<Call>& call);

  bool in_step() const;  // It is a primary that serves, or a backup.
  ReplicaLoad load() const;

  // Leaves the shard to the other copies, if it can within a few seconds.
  void Leave();
  // After that, once the writers have been drained: saves the state if the record still names it.
  absl::Status SaveState();

 private:
  using Role = v1::ReplicaInfo::Role;

  // What the agent acts on in one step.
  struct View {
    Record record;
    Clock::time_point learned;  // When that became known.
    v1::Copy own;
    Role role;
    ShardFolder::Saved saved;
    std::optional<Clock::time_point> stopping;
    bool switchover;  // One is wanted in this term.
  };
  // What a primary knows of another copy.
  struct Spare {
    std::future<absl::Status> fill;
    int64_t must_hold = 0;  // Before it is listed.
    int64_t version = 0;    // The latest record that has listed it, or that it is to be added to.
    Clock::time_point not_before;  // For the next fill.
  };
  enum class Handover : uint8_t { kNone, kEndingCalls, kFlushing };

  Replica(ReplicaOptions options, ShardState& state, Checkpointers& checkpointers);

  v1::ReplicaInfo Info() const;
  void Learn(const Record& record);
  void Wake();
  absl::StatusOr<int64_t> Accept(v1::AppendRequest& request, const wire::Payload& payload);

  // The rest are the agent's. These are in roles.cc.
  void Run(const std::stop_token& stop);
  View Look() const;
  void Step();
  // Has an effect only if the incarnation is still the view's.
  bool Become(const View& view, Role role, uint64_t incarnation);
  void SetProblem(const std::string& problem);
  void Fail(const absl::Status& failure);
  // True if the arbiter has answered, whoever has won.
  bool Consult(const std::optional<Record>& swap);
  bool IsGone(const View& view, const v1::Copy& copy) const;
  void Watch(const View& view);
  void Wait(const View& view);
  absl::StatusOr<uint64_t> ChooseClaim(const View& view) const;
  void Claim(const View& view);
  void TakeOver(const View& view);
  Tail StepDown(const View& view);
  void GiveUp(const View& view, const absl::Status& why);

  // These are in leading.cc.
  void Lead(const View& view);
  bool KeepsUnloadedState(const View& view);
  bool DropFailed(const View& view);
  void Drop(int replica, uint64_t incarnation);
  void BeginServing(const View& view);
  void AddSpares(const View& view);
  void BeginFill(const View& view, int replica, const v1::ReplicaInfo& info);
  void HandOver(const View& view);
  ChangeLog::Target TargetOf(const v1::Copy& copy);

  const ReplicaOptions options_;
  ShardState& state_;
  Shard& shard_;
  Checkpointers& checkpointers_;

  mutable Mutex mutex_;
  std::condition_variable_any changed_;
  bool news_ ABSL_GUARDED_BY(mutex_) = false;
  Record record_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point learned_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  Role role_ ABSL_GUARDED_BY(mutex_) = v1::ReplicaInfo::WAITING;
  uint64_t incarnation_ ABSL_GUARDED_BY(mutex_);
  ShardFolder::Saved saved_ ABSL_GUARDED_BY(mutex_);
  std::pair<int64_t, int64_t> appended_ ABSL_GUARDED_BY(mutex_);  // The latest term and sequence.
  int calls_ ABSL_GUARDED_BY(mutex_) = 0;                         // In AsPrimary.
  int64_t switchover_ ABSL_GUARDED_BY(mutex_) = 0;                // The term that is to end.
  std::optional<Clock::time_point> stopping_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;  // It takes no entries.
  bool left_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point rests_until_ ABSL_GUARDED_BY(mutex_);
  std::string problem_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::atomic<Clock::time_point> asked_;  // By a client, for its ReplicaInfo.
  std::atomic<int64_t> takeovers_ = 0;
  std::atomic<int64_t> divergences_ = 0;
  std::atomic<int64_t> arbiter_errors_ = 0;
  std::atomic<int64_t> fill_bytes_ = 0;

  std::unique_ptr<Arbiter> arbiter_;
  absl::Status arbiter_failure_ = absl::UnavailableError("it has not been asked");
  Clock::time_point consulted_;
  std::optional<Record> claim_;  // That a copy which holds nothing has tried to swap in.
  int64_t led_ = 0;              // The term for which the log is open.
  Handover handover_ = Handover::kNone;
  std::chrono::milliseconds rest_{};  // After the latest divergence.

  Inbox inbox_;
  std::optional<Gossip> gossip_;
  ChangeLog log_;
  Comparer comparer_;
  std::map<int, Spare> spares_;  // By replica.
  std::future<void> comparing_;
  Clock::time_point compared_;
  std::jthread agent_;
};

}  // namespace embedshard::server
