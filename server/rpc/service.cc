#include "server/rpc/service.h"

#include <atomic>
#include <condition_variable>
#include <deque>

#include "absl/strings/str_cat.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "server/checkpoint/gate.h"
#include "server/replication/replica.h"
#include "server/request/named_tables.h"
#include "server/rpc/handlers.h"
#include "wire/checkpoint_name.h"

namespace embedshard::server {
namespace {

// How a method is run.
enum Trait : uint16_t {
  kQuick = 1,        // It never waits for the device's queue, so it runs on the caller's thread.
  kOfAStep = 2,      // It may run there.
  kReadOnly = 4,     // A token that may only look up may call it.
  kAnyState = 8,     // It works on a shard that has lost updates.
  kGated = 16,       // It changes tables without a writer.
  kSkippable = 32,   // It need not run once its client has gone. Other shards' changes may follow.
  kReads = 64,       // Its reply is of no use if a restore has begun while it ran.
  kFrees = 128,      // It must wait for a snapshot to be read, and not only for its cut.
  kAnyCopy = 256,    // A copy that is not the primary takes it too.
  kOfPeers = 512,    // Only the shard's other copies may call it.
  kUnfrozen = 1024,  // It goes on while a resize is being committed.
  kPaced = 2048,     // It changes rows, and so waits while those of a resize fall behind.
};

// Parsing a larger request would keep the caller's thread for long.
constexpr int64_t kLargestInlineRequest = int64_t{1} << 20;

absl::Status Stopping() { return absl::UnavailableError("the shard is stopping"); }

absl::Status OnlyLooksUp() { return absl::PermissionDeniedError("this token may only look up"); }

absl::Status CheckAccess(Access access, int traits, Access of_peers) {
  if (access == Access::kNone) return UnknownToken();
  if ((traits & kOfPeers) != 0) {
    if (access == of_peers) return absl::OkStatus();
    return absl::PermissionDeniedError(
        "only the shard's other copies may call this (--peer_token_file)");
  }
  if (access == Access::kPeer)
    return absl::PermissionDeniedError("this token is for the shard's copies alone");
  if (access == Access::kAll || (traits & kReadOnly) != 0) return absl::OkStatus();
  return OnlyLooksUp();
}

}  // namespace

class Service::State {
 public:
  struct Method {
    std::string path;
    int traits;
    std::function<absl::Status(const std::shared_ptr<Call>&)> run;  // Finishes it, or fails.
    std::unique_ptr<RequestMetrics> metrics;
  };

  State(const ServiceOptions& options, Shard& shard, std::unique_ptr<SharedBuffers> buffers,
        prometheus::Registry& registry)
      : shared_buffers(std::move(buffers)),
        budget(shard.limits()),
        transfers(shard.pools(), budget, shard.limits()),
        resources{shard, budget, transfers, shared_buffers.get()},
        tickets(shard.limits().ticket_bytes),
        shard_state(shard, options.on_change),
        checkpointers(options.checkpoint_dir, *options.files, shard_state,
                      options.replicas ? options.replicas->index : 0, options.follows_resizes),
        resizer(shard_state, checkpointers, options.dial),
        handlers(resources, tickets, shard_state, checkpointers, resizer,
                 {options.mailbox_socket, options.local_key}, std::bind_front(&State::Later, this)),
        registry_(registry),
        of_peers_(options.replicas && options.replicas->peers_have_tokens ? Access::kPeer
                                                                          : Access::kAll),
        threads_(options.request_threads) {
    AddShardMethods();
    AddCheckpointMethods();
    AddResizeMethods();
    if (options.replicas) AddReplicaMethods();
  }

  void Handle(const Method& method, Exchange exchange) {
    const bool small = wire::TotalBytes(exchange.request) <= kLargestInlineRequest;
    const absl::Status allowed = CheckAccess(exchange.access, method.traits, of_peers_);
    if (allowed.ok() && NeedsPrimary(method))
      replica->HoldReply(exchange, (method.traits & kReads) != 0);
    const auto call = std::make_shared<Call>(resources, *method.metrics, std::move(exchange));
    if (!allowed.ok()) {
      call->Fail(allowed);
    } else if ((method.traits & kQuick) != 0) {
      Run(method, call);
    } else if ((method.traits & kOfAStep) != 0 && small && resources.shard.idle() &&
               !checkpointers.saving() && !inline_.exchange(true)) {
      Run(method, call);
      inline_ = false;
    } else {
      Post(method, call);
    }
  }

  // Runs `run` unless another copy serves.
  bool IfPrimary(absl::FunctionRef<void()> run) const {
    const auto own = [&] {
      run();
      return absl::OkStatus();
    };
    return (replica != nullptr ? replica->AsPrimary(own) : own()).ok();
  }

  void Drain() {
    IfPrimary([&] { resizer.Leave(); });
    if (replica != nullptr) replica->Leave();
    resizer.StepDown();
    MutexLock lock(mutex_);
    draining_ = true;
    while (running_ > 0) finished_.wait(lock);
    lock.unlock();
    shard_state.Replay(change::DrainWriters{}).IgnoreError();
    checkpointers.Stop();
  }

  const std::unique_ptr<SharedBuffers> shared_buffers;
  Budget budget;
  Transfers transfers;
  const CallResources resources;
  Tickets tickets;
  ShardState shard_state;

  Checkpointers checkpointers;
  Resizer resizer;
  Handlers handlers;
  std::deque<Method> methods;
  std::unique_ptr<Replica> replica;  // Null unless the shard has other copies.

 private:
  bool NeedsPrimary(const Method& method) const {
    return replica != nullptr && (method.traits & kAnyCopy) == 0;
  }

  void Post(const Method& method, const std::shared_ptr<Call>& call) {
    threads_.Post([this, &method, call] { Run(method, call); });
  }

  bool Later(std::function<void()> task) {
    const MutexLock lock(mutex_);
    if (draining_) return false;
    ++running_;
    threads_.Post([this, task = std::move(task)] {
      task();
      const MutexLock ended(mutex_);
      if (--running_ == 0) finished_.notify_all();
    });
    return true;
  }

  void Run(const Method& method, const std::shared_ptr<Call>& call) {
    MutexLock lock(mutex_);
    const bool draining = draining_;
    ++running_;
    lock.unlock();
    const auto run = [&] { return draining ? Stopping() : RunAdmitted(method, call); };
    const absl::Status status = NeedsPrimary(method) ? replica->AsPrimary(run) : run();
    if (!status.ok()) call->Fail(status);
    lock.lock();
    if (--running_ == 0) finished_.notify_all();
  }

  absl::Status RunAdmitted(const Method& method, const std::shared_ptr<Call>& call) {
    if ((method.traits & kSkippable) != 0 && call->cancelled()) {
      return absl::CancelledError("the client has gone");
    }
    const auto thawed = [&] {
      if (shard_state.transition().frozen())
        return absl::UnavailableError("the shard is being resized");
      return method.run(call);
    };
    if ((method.traits & kUnfrozen) != 0) return method.run(call);
    const auto paced = [&] { return Through(resizer.pace(), method, call, thawed); };
    if ((method.traits & kPaced) != 0) return Through(resizer.freeze(), method, call, paced);
    return Through(resizer.freeze(), method, call, thawed);
  }

  // If the gate is closed, the call begins again once it opens.
  absl::Status Through(Gate& gate, const Method& method, const std::shared_ptr<Call>& call,
                       absl::FunctionRef<absl::Status()> run) {
    const Gate::Entry entry = gate.Enter([this, &method, call] { Post(method, call); });
    if (entry == Gate::Entry::kWaiting) return absl::OkStatus();
    if (entry == Gate::Entry::kTurnedAway) return absl::UnavailableError("the shard is paused");
    absl::Status status = run();
    gate.Leave();
    return status;
  }

  // A pause of the call's namespace holds it up, and so does one of all.
  absl::Status UnlessPaused(const Method& method, const std::shared_ptr<Call>& call,
                            absl::FunctionRef<absl::Status()> run) {
    if ((method.traits & kGated) == 0) return run();
    ES_RETURN_IF_ERROR(CheckNamespace(call->space()));
    ES_ASSIGN_OR_RETURN(Checkpointer* const own, checkpointers.Of(call->space()));
    const auto gate = (method.traits & kFrees) != 0 ? &Gates::drops : &Gates::changes;
    return Through(checkpointers.every().gates().*gate, method, call,
                   [&] { return Through(own->gates().*gate, method, call, run); });
  }

  template <typename Request, typename Handle>
  void AddMethod(const char* service, const char* name, int traits, Handle handle) {
    const auto run = [this, traits, handle,
                      place = methods.size()](const std::shared_ptr<Call>& call) {
      Request request;
      ES_RETURN_IF_ERROR(call->Parse(request));
      if constexpr (requires { request.space(); }) {
        ES_RETURN_IF_ERROR(call->SetSpace(request.space()));
        PutInNamespace(call->space(), request);
      }
      return UnlessPaused(methods[place], call, [&] {
        if constexpr (requires { request.layout_version(); }) {
          const int64_t version = request.layout_version();
          if (version != 0 && version < resources.shard.layout_version()) return FleetResized();
        }
        if ((traits & kAnyState) == 0) ES_RETURN_IF_ERROR(call->CheckCurrent());
        return handle(request, call);
      });
    };
    methods.push_back(
        {absl::StrCat("/embedshard.v1.", service, "/", name), traits, run,
         std::make_unique<RequestMetrics>(registry_, name, (traits & kOfAStep) != 0)});
  }

  template <typename Request, typename Reply>
  void AddShard(const char* name, int traits) {
    AddMethod<Request>("Shard", name, traits, [this, traits](Request& request, const auto& call) {
      Reply reply;
      const absl::Status status = handlers.Handle(request, reply, *call);
      if ((traits & kReads) != 0) ES_RETURN_IF_ERROR(call->CheckCurrent());
      ES_RETURN_IF_ERROR(status);
      call->Finish(reply);
      return absl::OkStatus();
    });
  }

  template <typename Request, typename Reply>
  void AddCheckpoints(const char* name, int traits = 0) {
    AddMethod<Request>(
        "Checkpoints", name, traits | kAnyState | kSkippable,
        [this](Request& request, const auto& call) -> absl::Status {
          Reply reply;
          const bool may_change = call->access() == Access::kAll;
          if constexpr (std::is_same_v<Request, v1::PauseRequest>) {
            if (!may_change &&
                (!request.for_export() || request.for_resize() || call->space() == kEveryNamespace))
              return OnlyLooksUp();
          }
          ES_ASSIGN_OR_RETURN(Checkpointer* const own, checkpointers.Of(call->space(), may_change));
          ES_RETURN_IF_ERROR(own->Handle(request, reply));
          call->Finish(reply);
          return absl::OkStatus();
        });
  }

  template <typename Request, typename Reply>
  void AddResizes(const char* name) {
    AddMethod<Request>("Resizes", name, kAnyState | kUnfrozen,
                       [this](Request& request, const auto& call) {
                         Reply reply;
                         ES_RETURN_IF_ERROR(resizer.Handle(request, reply));
                         call->Finish(reply);
                         return absl::OkStatus();
                       });
  }

  void AddResizeMethods() {
    AddResizes<v1::ResizePlan, v1::Progress>("BeginResize");
    AddResizes<v1::MoveRowsRequest, v1::Progress>("MoveRows");
    AddResizes<v1::PrepareResizeRequest, v1::PrepareResizeResponse>("PrepareResize");
    AddResizes<v1::EndResizeRequest, v1::EndResizeResponse>("EndResize");
    AddMethod<v1::PutRowsRequest>(
        "Resizes", "PutRows", kAnyState | kUnfrozen, [this](auto& request, auto& call) {
          ES_RETURN_IF_ERROR(call->Receive(request));
          ES_RETURN_IF_ERROR(resizer.Put(request, call->payload().payload));
          v1::PutRowsResponse reply;
          call->Finish(reply);
          return absl::OkStatus();
        });
  }

  template <typename Request, typename Reply>
  void AddReplicas(const char* name, int traits) {
    AddMethod<Request>("Replicas", name, traits | kAnyState | kAnyCopy | kUnfrozen,
                       [this](Request& request, const auto& call) {
                         Reply reply;
                         ES_RETURN_IF_ERROR(replica->Handle(request, reply));
                         call->Finish(reply);
                         return absl::OkStatus();
                       });
  }

  void AddReplicaMethods() {
    AddReplicas<v1::GetReplicaInfoRequest, v1::ReplicaInfo>("GetReplicaInfo", kQuick | kReadOnly);
    AddReplicas<v1::SwitchoverRequest, v1::SwitchoverResponse>("Switchover", kSkippable);
    AddReplicas<v1::ReplicaInfo, v1::ReplicaInfo>("Gossip", kQuick | kOfPeers);
    AddMethod<v1::AppendRequest>(
        "Replicas", "Append", kQuick | kOfPeers | kAnyState | kAnyCopy | kUnfrozen,
        [this](auto& request, auto& call) { return replica->Append(request, call); });
  }

  void AddShardMethods() {
    AddShard<v1::GetShardInfoRequest, v1::ShardInfo>("GetShardInfo",
                                                     kQuick | kReadOnly | kAnyState | kUnfrozen);
    AddShard<v1::JoinFleetRequest, v1::JoinFleetResponse>("JoinFleet", kAnyState | kSkippable);
    AddShard<v1::CreateTableRequest, v1::TableInfo>("CreateTable", kGated | kSkippable);
    AddShard<v1::DescribeTableRequest, v1::TableInfo>("DescribeTable", kQuick | kReadOnly | kReads);
    AddShard<v1::ListTablesRequest, v1::ListTablesResponse>("ListTables",
                                                            kQuick | kReadOnly | kReads);
    AddShard<v1::DropTableRequest, v1::DropTableResponse>("DropTable", kGated | kFrees);
    AddShard<v1::LookupRequest, v1::LookupResponse>("Lookup",
                                                    kOfAStep | kReadOnly | kSkippable | kReads);
    AddShard<v1::UpdateRequest, v1::UpdateResponse>("Update", kGated | kPaced);
    AddShard<v1::OpenWriterRequest, v1::OpenWriterResponse>("OpenWriter", kSkippable);
    AddMethod<v1::PartRequest>("Shard", "SendPart", kOfAStep | kPaced,
                               std::bind_front(&Handlers::Park, &handlers));
    AddShard<v1::CloseWriterRequest, v1::CloseWriterResponse>("CloseWriter", kAnyState);
    AddShard<v1::HealRequest, v1::HealResponse>("Heal", kSkippable);
    AddShard<v1::ReadRowsRequest, v1::ReadRowsResponse>("ReadRows", kSkippable | kReads);
    AddShard<v1::WriteRowsRequest, v1::WriteRowsResponse>("WriteRows", kGated | kPaced);
    AddShard<v1::ListIdsRequest, v1::ListIdsResponse>("ListIds", kSkippable | kReads);
    AddShard<v1::UploadRequest, v1::UploadResponse>("Upload", kQuick | kReadOnly | kUnfrozen);
    AddShard<v1::DownloadRequest, v1::DownloadResponse>("Download", kQuick | kReadOnly | kUnfrozen);
  }

  void AddCheckpointMethods() {
    AddCheckpoints<v1::PauseRequest, v1::PauseResponse>("Pause", kReadOnly);
    AddCheckpoints<v1::ExportRequest, v1::ExportResponse>("Export", kReadOnly);
    AddCheckpoints<v1::SaveRequest, v1::SaveResponse>("Save");
    AddCheckpoints<v1::CommitRequest, v1::CheckpointInfo>("Commit");
    AddCheckpoints<v1::VerifyRequest, v1::VerifyResponse>("Verify");
    AddCheckpoints<v1::LoadRequest, v1::Progress>("Load");
    AddCheckpoints<v1::ResumeRequest, v1::ResumeResponse>("Resume", kUnfrozen | kReadOnly);
    AddCheckpoints<v1::ListCheckpointsRequest, v1::ListCheckpointsResponse>("ListCheckpoints");
    AddCheckpoints<v1::DeleteCheckpointRequest, v1::DeleteCheckpointResponse>("DeleteCheckpoint");
    AddCheckpoints<v1::CheckFilesRequest, v1::CheckFilesResponse>("CheckFiles");
    AddCheckpoints<v1::AuditRequest, v1::AuditResponse>("Audit", kReadOnly);
  }

  prometheus::Registry& registry_;
  const Access of_peers_;
  std::atomic<bool> inline_ = false;
  Mutex mutex_;
  std::condition_variable finished_;
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  TaskQueue threads_;  // Last, so that it stops first.
};

absl::StatusOr<std::unique_ptr<Service>> Service::Start(const ServiceOptions& options, Shard& shard,
                                                        prometheus::Registry& registry) {
  std::unique_ptr<SharedBuffers> buffers;
  if (options.share_memory) {
    ES_ASSIGN_OR_RETURN(buffers, SharedBuffers::Start(shard.backend(), shard.limits().shared_bytes,
                                                      shard.limits().connections));
  }
  auto state = std::make_unique<State>(options, shard, std::move(buffers), registry);
  ES_RETURN_IF_ERROR(
      state->shard_state.Apply(change::StartRun{kEveryNamespace, shard.epoch()}).status());
  if (options.replicas) {
    ES_ASSIGN_OR_RETURN(state->replica, Replica::Start(*options.replicas, options.checkpoint_dir,
                                                       state->shard_state, state->checkpointers));
  } else {
    ES_RETURN_IF_ERROR(state->checkpointers.LoadState());
  }
  return std::unique_ptr<Service>(new Service(std::move(state)));
}

Service::Service(std::unique_ptr<State> state) : state_(std::move(state)) {}
Service::~Service() { Drain(); }

std::vector<std::string> Service::paths() const {
  std::vector<std::string> paths;
  for (const State::Method& method : state_->methods) paths.push_back(method.path);
  return paths;
}

void Service::Handle(size_t method, Exchange exchange) {
  state_->Handle(state_->methods[method], std::move(exchange));
}

void Service::Expire(Clock::time_point now) {
  const bool serves = state_->IfPrimary([&] {
    if (!state_->shard_state.transition().frozen()) state_->shard_state.Expire(now);
    state_->resizer.Expire(now);
  });
  if (!serves) state_->resizer.StepDown();
  state_->transfers.Expire(now);
  state_->tickets.Expire(now);
  state_->checkpointers.Expire(now);
}

void Service::Drain() { state_->Drain(); }
bool Service::in_step() const { return state_->replica == nullptr || state_->replica->in_step(); }

absl::Status Service::SaveState() {
  return state_->replica != nullptr ? state_->replica->SaveState()
                                    : state_->checkpointers.SaveState();
}

Shard& Service::shard() const { return state_->resources.shard; }
Transfers& Service::transfers() const { return state_->transfers; }

ServiceLoad Service::load() const {
  const Checkpointers::Totals checkpoints = state_->checkpointers.totals();
  return {.lookup_bytes = state_->budget.lookup_bytes(),
          .update_bytes = state_->budget.update_bytes(),
          .ticket_bytes = state_->tickets.bytes(),
          .shared_bytes = state_->shared_buffers ? state_->shared_buffers->bytes() : 0,
          .waiting_parts = state_->handlers.waiting_parts(),
          .paused_seconds = checkpoints.paused_seconds,
          .last_checkpoint_time = checkpoints.last_checkpoint_time,
          .damaged_checkpoints = checkpoints.damaged_checkpoints,
          .saves_fail = checkpoints.saves_fail,
          .paces = state_->shard_state.writers().paces(),
          .resizing = state_->resizer.busy(),
          .resize_sent_bytes = state_->resizer.sent_bytes(),
          .replica =
              state_->replica != nullptr ? std::optional(state_->replica->load()) : std::nullopt};
}

ShardMetrics Service::metrics() const {
  return {shard(), [this] { return load(); }};
}

}  // namespace embedshard::server
