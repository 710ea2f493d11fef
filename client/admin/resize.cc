#include "client/admin/resize.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/periodic.h"
#include "base/status_macros.h"
#include "client/admin/catalog.h"
#include "client/admin/census.h"
#include "client/admin/lease.h"
#include "client/admin/long_calls.h"
#include "client/admin/resize_plan.h"
#include "client/carriers/warning.h"
#include "client/update/healing.h"
#include "table/checks.h"
#include "table/namespace.h"

namespace embedshard::client {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr seconds kBetweenRenewals(2);
// Trainers wait from the pause on, so calls get little patience then.
constexpr seconds kLongestCallInPause(2);
constexpr milliseconds kFirstCatchUp(100);
constexpr milliseconds kRecheck(50);

// One attempt.
class Resizing {
 public:
  Resizing(Session& session, const PlannedResize& planned, const Progress& progress)
      : session_(session),
        everyone_(*planned.everyone),
        plan_(planned.plan),
        name_(plan_.next().resize()),
        progress_(progress) {}

  absl::Status Run() {
    absl::Status status;
    {
      const std::jthread renewer = Every(kBetweenRenewals, std::bind_front(&Resizing::Renew, this));
      status = Move();
      if (status.ok()) status = Pause();
      if (status.ok()) status = CheckSteps();
      if (status.ok()) status = Prepare();
      status = End(status);
    }
    if (status.ok() && progress_) progress_(moved_, moved_);
    return status;
  }

 private:
  // For the shards from `first` to before `last`.
  Requests To(int first, int last, const google::protobuf::MessageLite& request) const {
    Requests requests(everyone_.size(), nullptr);
    std::fill(requests.begin() + first, requests.begin() + last, &request);
    return requests;
  }
  Requests ToAll(const google::protobuf::MessageLite& request) const {
    return To(0, everyone_.size(), request);
  }

  CallOptions Briefly(const char* method) const {
    CallOptions options = session_.OptionsFor(method);
    options.timeout = kLongestCallInPause;
    options.retry_timeout = kLongestCallInPause;
    options.interrupted = &never_;
    return options;
  }

  void Renew(const std::function<bool()>& stopped) const {
    v1::MoveRowsRequest request;
    request.set_resize(name_);
    request.set_only_renew(true);
    CallOptions options = Briefly("Resizes/MoveRows");
    options.retry_timeout = {};
    options.interrupted = &stopped;
    everyone_.Ask<v1::Progress>(options, ToAll(request));
  }

  absl::Status Move() {
    const CallOptions begin = session_.OptionsFor("Resizes/BeginResize");
    ES_RETURN_IF_ERROR(Pursue<v1::Progress>(everyone_, begin, To(0, 1, plan_), nullptr).status());
    ES_RETURN_IF_ERROR(Pursue<v1::Progress>(everyone_, begin, ToAll(plan_), nullptr).status());
    return AwaitFewLeft();
  }

  absl::Status AwaitFewLeft() {
    v1::MoveRowsRequest request;
    request.set_resize(name_);
    const auto report = [&](int64_t done, int64_t total) {
      moved_ = total;
      if (progress_) progress_(done, total);
    };
    return Pursue<v1::Progress>(everyone_, session_.OptionsFor("Resizes/MoveRows"), ToAll(request),
                                report)
        .status();
  }

  // Returns what some shard still lacks, and then holds no lease.
  absl::StatusOr<std::string> TryToPause(milliseconds patience) {
    ES_ASSIGN_OR_RETURN(Replies<v1::PauseResponse> paused,
                        lease_.emplace(session_, Lease::Purpose::kResize).Take());
    const absl::StatusOr<Replies<v1::PauseResponse>> level =
        lease_->CatchUp(std::move(paused), patience);
    ES_RETURN_IF_ERROR(level.status());
    for (int shard = 0; shard < session_.shard_count(); ++shard) {
      if ((*level)[shard]->behind().empty()) continue;
      lease_.reset();
      return absl::StrCat(everyone_.label(shard), " lacks ", (*level)[shard]->behind());
    }
    ES_RETURN_IF_ERROR(CheckNoHalfStep(*level, "nothing was changed"));
    return "";
  }

  // Comes to rest between two steps of every writer. One that is slow to finish its step does not
  // hold up the others for long.
  absl::Status Pause() {
    const Clock::time_point overdue = Clock::now() + session_.options().timeout;
    std::optional<std::set<HoldName>> holds;
    for (milliseconds patience = kFirstCatchUp;;
         patience = std::min<milliseconds>(2 * patience, Lease::kCatchUp)) {
      const bool last = holds && Clock::now() >= overdue;
      ES_RETURN_IF_ERROR(Heal(session_, last ? *holds : std::set<HoldName>()));
      ES_ASSIGN_OR_RETURN(const std::string lack, TryToPause(patience));
      if (lack.empty()) return absl::OkStatus();
      if (last) {
        return absl::DeadlineExceededError(
            absl::StrCat("nothing was changed, as a step stays unfinished: ", lack));
      }
      if (!holds) {
        ES_ASSIGN_OR_RETURN(holds, ListHolds(session_));
      }
      for (const auto until = Clock::now() + patience; Clock::now() < until;
           std::this_thread::sleep_for(kRecheck)) {
        ES_RETURN_IF_ERROR(session_.context().CheckNotInterrupted());
      }
      ES_RETURN_IF_ERROR(AwaitFewLeft());
    }
  }

  // The ages of a keyed table's rows count from their shard's step.
  absl::Status CheckSteps() const {
    const auto keyed = [](const auto& table) { return table.definition().has_keys(); };
    if (session_.options().space != kEveryNamespace ||
        std::ranges::none_of(plan_.tables(), keyed)) {
      return absl::OkStatus();
    }
    const auto request = session_.NewRequest<v1::ListTablesRequest>();
    const auto lists = session_.transport().Ask<v1::ListTablesResponse>(
        Briefly("Shard/ListTables"), Requests(session_.shard_count(), &request));
    ES_RETURN_IF_ERROR(FirstError(lists));
    // The lowest and the highest, by namespace and name.
    std::map<std::pair<std::string, std::string>, std::pair<int64_t, int64_t>> steps;
    for (const auto& list : lists) {
      for (const v1::TableInfo& table : list->tables()) {
        if (!keyed(table)) continue;
        const int64_t step = table.step();
        auto& [low, high] =
            steps.try_emplace({table.space(), table.definition().name()}, step, step).first->second;
        low = std::min(low, step);
        high = std::max(high, step);
      }
    }
    for (const auto& [table, range] : steps) {
      if (range.first == range.second) continue;
      return InTable(table.second,
                     absl::FailedPreconditionError(absl::StrCat(
                         "its shards are at steps ", range.first, " and ", range.second,
                         ", so nothing was changed; bring them level with `embedshard alter ",
                         table.second, " --step=", range.second,
                         table.first.empty() ? "" : " --namespace=", table.first, "`")));
    }
    return absl::OkStatus();
  }

  absl::Status Prepare() {
    v1::PrepareResizeRequest request;
    request.set_resize(name_);
    request.set_lease(lease_->id());
    const CallOptions options = Briefly("Resizes/PrepareResize");
    const int old = plan_.shard_count();
    ES_ASSIGN_OR_RETURN(auto prepared, Pursue<v1::PrepareResizeResponse>(
                                           everyone_, options, To(0, old, request), nullptr));
    *request.mutable_inheritance() = std::move(*prepared[0]->mutable_inheritance());
    return Pursue<v1::PrepareResizeResponse>(everyone_, options, To(old, everyone_.size(), request),
                                             nullptr)
        .status();
  }

  // Commits if all has gone well so far. A shard that this does not reach asks shard 0 itself.
  absl::Status End(const absl::Status& so_far) {
    v1::EndResizeRequest request;
    request.set_resize(name_);
    request.set_commit(so_far.ok());
    CallOptions options = Briefly("Resizes/EndResize");
    if (so_far.ok()) options.retry_timeout = session_.options().retry_timeout;
    const absl::StatusOr<v1::EndResizeResponse> decision =
        std::move(everyone_.Ask<v1::EndResizeResponse>(options, To(0, 1, request))[0]);
    if (so_far.ok() && !decision.ok()) {
      return {
          decision.status().code(),
          absl::StrCat(decision.status().message(),
                       "; the change has been made on all shards or on none, so ask for it again")};
    }
    const bool committed = so_far.ok() && decision->resize() == name_;
    request.set_commit(committed);
    options = Briefly("Resizes/EndResize");
    everyone_.Ask<v1::EndResizeResponse>(options, To(1, everyone_.size(), request));
    lease_.reset();
    if (!committed)
      return so_far.ok() ? absl::AbortedError("shard 0 has given the resize up") : so_far;

    session_.transport().MarkOutdated();
    request.set_await_freeing(true);
    options.timeout = session_.options().timeout;
    everyone_.Ask<v1::EndResizeResponse>(options, ToAll(request));
    return absl::OkStatus();
  }

  Session& session_;
  Transport& everyone_;
  const v1::ResizePlan& plan_;
  const uint64_t name_;
  const Progress& progress_;
  const std::function<bool()> never_;
  std::optional<Lease> lease_;
  int64_t moved_ = 0;
};

absl::Status AwaitOtherResize(const Session& session) {
  for (int round = 1;; ++round) {
    ES_ASSIGN_OR_RETURN(const Infos infos, AskInfos(session.transport(), session.options()));
    if (std::ranges::none_of(infos, &v1::ShardInfo::resizing)) return absl::OkStatus();
    if (round == seconds(1) / kRecheck) {
      Notice(
          "waiting for another client's resize or alter; if that client has died, it ends within "
          "10 s");
    }
    ES_RETURN_IF_ERROR(session.context().CheckNotInterrupted());
    std::this_thread::sleep_for(kRecheck);
  }
}

// Plans and runs, again if the plan has gone out of date.
absl::StatusOr<PlannedResize> Lead(Connection& connection,
                                   absl::FunctionRef<absl::StatusOr<PlannedResize>(Session&)> plan,
                                   const ResizeOptions& options) {
  int attempts = 0;
  return WhileLeasesEnd([&]() -> absl::StatusOr<PlannedResize> {
    std::this_thread::sleep_for(kRecheck * attempts * attempts);
    ++attempts;
    ES_ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, connection.Current());
    if (!options.dry_run) ES_RETURN_IF_ERROR(AwaitOtherResize(*session));
    ES_ASSIGN_OR_RETURN(PlannedResize planned, plan(*session));
    planned.changes &= !options.dry_run;
    if (planned.changes) ES_RETURN_IF_ERROR(Resizing(*session, planned, options.progress).Run());
    return planned;
  });
}

}  // namespace

absl::StatusOr<Resized> Resize(Connection& connection, const ResizeOptions& options) {
  const std::shared_ptr<Session> before = connection.session();
  ES_RETURN_IF_ERROR(before->CatchUp());
  ES_RETURN_IF_ERROR(CheckCanBeResized(*before));
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> all, connection.OpenOnEveryNamespace());
  const std::shared_ptr<Session> last = connection.session();
  const auto plan = [&](Session& session) { return PlanResize(session, options); };
  ES_ASSIGN_OR_RETURN(PlannedResize planned, Lead(*all, plan, options));
  if (planned.changes && last->version() < planned.plan.next().version())
    last->transport().MarkOutdated();
  connection.Current().IgnoreError();  // If a shard has failed since, the next call says so.
  for (TablePlacement& table : planned.result.tables) {
    if (const std::string own = connection.context().options().space + "/";
        table.name.starts_with(own))
      table.name.erase(0, own.size());
  }
  std::ranges::stable_sort(planned.result.tables, {}, &TablePlacement::name);
  return std::move(planned.result);
}

absl::Status Alter(const TableState& table, const Alteration& change) {
  Connection& connection = *table.connection;
  ES_RETURN_IF_ERROR(connection.session()->CatchUp());
  const auto plan = [&](Session& session) { return PlanAlter(session, table, change); };
  ES_RETURN_IF_ERROR(Lead(connection, plan, {}).status());
  connection.Current().IgnoreError();  // As above.
  if (change.optimizer) WarnOfIdleDecay(table.definition().name, *change.optimizer);
  return absl::OkStatus();
}

}  // namespace embedshard::client
