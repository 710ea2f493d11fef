// What other threads ask of a Replica.
#include "server/replication/replica.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/random_name.h"
#include "base/status_macros.h"

namespace embedshard::server {
namespace {

using Roles = v1::ReplicaInfo;

constexpr std::chrono::seconds kLongestSwitchover(10);

}  // namespace

Replica::Replica(ReplicaOptions options, ShardState& state, Checkpointers& checkpointers)
    : options_(std::move(options)),
      state_(state),
      shard_(state.shard()),
      checkpointers_(checkpointers),
      incarnation_(NewRandomName()),
      inbox_(state, [this] { return checkpointers_.DropState(); }),
      log_(shard_, [this] { Wake(); }),
      comparer_(log_, shard_) {}

absl::StatusOr<std::unique_ptr<Replica>> Replica::Start(ReplicaOptions options,
                                                        const std::string& checkpoint_dir,
                                                        ShardState& state,
                                                        Checkpointers& checkpointers) {
  std::unique_ptr<Replica> replica(new Replica(std::move(options), state, checkpointers));
  Replica& self = *replica;
  const ReplicaOptions& given = self.options_;
  ES_ASSIGN_OR_RETURN(const ShardFolder::Saved saved,
                      checkpointers.BeginAsCopy([&self] { return self.log_.Confirm(); }));
  const int shard = state.shard().id().index;
  if (given.etcd.empty()) {
    const std::string folder = given.folder.empty() ? checkpoint_dir + "/arbiter" : given.folder;
    ES_ASSIGN_OR_RETURN(self.arbiter_,
                        OpenFolderArbiter(absl::StrCat(folder, "/", shard), given.index));
  } else {
    self.arbiter_ = OpenEtcdArbiter(given.etcd, absl::StrCat(given.etcd_prefix, "/", shard),
                                    given.failover_timeout / 2);
  }
  {
    const MutexLock lock(self.mutex_);
    self.saved_ = saved;
  }
  state.set_journal(self.log_);
  self.gossip_.emplace(
      given, [&self] { return self.Info(); },
      [&self](const Record& record) { self.Learn(record); });
  self.agent_ = std::jthread([&self](const std::stop_token& stop) { self.Run(stop); });
  return replica;
}

Replica::~Replica() {
  agent_ = {};
  log_.Close();
  gossip_.reset();
}

absl::Status Replica::AsPrimary(absl::FunctionRef<absl::Status()> run) {
  MutexLock lock(mutex_);
  if (role_ != Roles::PRIMARY) return NotPrimary();
  ++calls_;
  lock.unlock();
  absl::Status status = run();
  lock.lock();
  if (--calls_ == 0 && role_ != Roles::PRIMARY) changed_.notify_all();
  return status;
}

void Replica::HoldReply(Exchange& exchange, bool reads) {
  exchange.finish = [this, mark = log_.Arrive(reads), finish = std::move(exchange.finish)](
                        const absl::Status& status, std::string message, wire::HostBytes bytes) {
    if (absl::IsUnavailable(status)) return finish(status, "", {});  // It shows nothing.
    log_.WhenSafe(mark, [finish, status, message = std::move(message),
                         bytes = std::move(bytes)](const absl::Status& safe) mutable {
      if (!safe.ok()) return finish(safe, "", {});
      finish(status, std::move(message), std::move(bytes));
    });
  };
}

v1::ReplicaInfo Replica::Info() const {
  v1::ReplicaInfo info;
  info.set_shard_index(shard_.id().index);
  info.set_shard_count(shard_.id().count);
  info.set_replica_count(static_cast<int32_t>(options_.peers.size()));
  info.set_on_gpu(!shard_.backend().is_host());
  info.set_lag_entries(log_.lag() + inbox_.lag());
  const MutexLock lock(mutex_);
  info.mutable_copy()->set_replica(options_.index);
  info.mutable_copy()->set_incarnation(incarnation_);
  info.set_role(role_);
  *info.mutable_record() = record_;
  info.set_problem(problem_);
  info.set_stopping(stopping_.has_value());
  info.set_resting(Clock::now() < rests_until_);
  info.set_saved_incarnation(saved_.incarnation);
  info.set_saved_alone(saved_.alone);
  return info;
}

void Replica::Wake() {
  const MutexLock lock(mutex_);
  news_ = true;
  changed_.notify_all();
}

void Replica::Learn(const Record& record) {
  const MutexLock lock(mutex_);
  if (record.version() > record_.version()) {
    record_ = record;
    learned_ = Clock::now();
  }
  news_ = true;
  changed_.notify_all();
}

absl::Status Replica::Handle(const v1::GetReplicaInfoRequest& /*request*/, v1::ReplicaInfo& reply) {
  asked_ = Clock::now();
  reply = Info();
  return absl::OkStatus();
}

absl::Status Replica::Handle(const v1::ReplicaInfo& request, v1::ReplicaInfo& reply) {
  ES_RETURN_IF_ERROR(CheckSameShard(Info(), request));
  Learn(request.record());
  reply = Info();
  return absl::OkStatus();
}

absl::Status Replica::Handle(const v1::SwitchoverRequest& request,
                             v1::SwitchoverResponse& /*reply*/) {
  MutexLock lock(mutex_);
  if (request.term() < record_.term()) return absl::OkStatus();
  if (role_ != Roles::PRIMARY || request.term() > record_.term()) return NotPrimary();
  if (record_.backups().empty()) {
    return absl::FailedPreconditionError("no backup is in step, so none can take over");
  }
  if (checkpointers_.paused()) return absl::UnavailableError("a save or a restore is under way");
  switchover_ = request.term();
  news_ = true;
  changed_.notify_all();
  const auto ended = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return request.term() < record_.term();
  };
  changed_.wait_for(lock, kLongestSwitchover, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return ended() || switchover_ == 0 || stopping_;
  });
  switchover_ = 0;
  if (ended()) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("it could not hand over", problem_.empty() ? "" : ": ", problem_));
}

absl::StatusOr<int64_t> Replica::Accept(v1::AppendRequest& request, const wire::Payload& payload) {
  const MutexLock lock(mutex_);
  if (request.term() < std::max(record_.term(), appended_.first)) {
    return absl::FailedPreconditionError("the sender's term has ended");
  }
  const bool begins = request.become() != 0 && request.become() != incarnation_;
  if ((request.become() == 0 || begins) && request.to() != incarnation_) {
    return absl::FailedPreconditionError("the copy has lost what it held");
  }
  if (closed_ || role_ > Roles::BACKUP)
    return absl::UnavailableError("the copy is changing its role");
  if (begins ? role_ == Roles::BACKUP || (saved_.incarnation != 0 && saved_.record_version == 0)
             : role_ == Roles::WAITING) {
    return absl::FailedPreconditionError(
        "the copy is not in the state that the sender takes it for");
  }
  if (begins) {
    incarnation_ = request.become();
    role_ = Roles::FILLING;
    saved_ = {};
    appended_ = {};
  }
  std::vector<SharedEntry> entries;
  if (const std::pair place(request.term(), request.sequence()); place > appended_) {
    appended_ = place;
    for (v1::LogEntry& message : *request.mutable_entries()) {
      entries.push_back(std::make_shared<const Entry>(
          Entry{std::move(message), entries.empty() ? payload : wire::Payload()}));
    }
  }
  return inbox_.Add(std::move(entries), request.safe());
}

absl::Status Replica::Append(v1::AppendRequest& request, const std::shared_ptr<Call>& call) {
  ES_RETURN_IF_ERROR(call->Receive(request));
  if (call->payload().payload.foreign()) {
    return absl::InvalidArgumentError("a payload of entries cannot lie in a shared buffer");
  }
  ES_ASSIGN_OR_RETURN(const int64_t last, Accept(request, call->payload().payload));
  inbox_.WhenRoom([call, last] {
    v1::AppendResponse reply;
    reply.set_last(last);
    call->Finish(reply);
  });
  return absl::OkStatus();
}

bool Replica::in_step() const {
  const MutexLock lock(mutex_);
  return role_ == Roles::PRIMARY || role_ == Roles::BACKUP;
}

ReplicaLoad Replica::load() const {
  const v1::ReplicaInfo info = Info();
  const Role role = info.role() == Roles::CHANGING ? Roles::WAITING : info.role();
  return {.role = absl::AsciiStrToLower(Roles::Role_Name(role)),
          .term = info.record().term(),
          .copies = info.replica_count(),
          .backups = role == Roles::PRIMARY ? info.record().backups_size() : 0,
          .lag_entries = info.lag_entries(),
          .takeovers = takeovers_,
          .divergences = divergences_,
          .arbiter_errors = arbiter_errors_,
          .fill_bytes = fill_bytes_};
}

void Replica::Leave() {
  MutexLock lock(mutex_);
  if (stopping_) return;
  stopping_ = Clock::now();
  news_ = true;
  changed_.notify_all();
  lock.unlock();
  gossip_->Hurry();
  const bool well = shard_.health().ok();
  lock.lock();
  // Time for a copy that has hung to be found out, and for the arbiter to answer.
  const auto patience = 2 * options_.failover_timeout + std::chrono::seconds(1);
  if (well)
    changed_.wait_for(lock, patience,
                      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return left_; });
  lock.unlock();
  agent_ = {};
  lock.lock();
  closed_ = true;
  lock.unlock();
  // A primary that is alone finishes the calls that are under way.
  if (!log_.followers().empty()) log_.Close();
  if (const absl::StatusOr<Tail> applied = inbox_.Finish(); !applied.ok())
    GiveUp(Look(), applied.status());
}

absl::Status Replica::SaveState() {
  MutexLock lock(mutex_);
  ES_RETURN_IF_ERROR(failure_);
  if (claim_ || !Names(record_, incarnation_)) return absl::OkStatus();
  const ShardFolder::Saved as{incarnation_, record_.backups().empty(), record_.version()};
  lock.unlock();
  return checkpointers_.SaveState(as);
}

}  // namespace embedshard::server
