#include "server/checkpoint/checkpointers.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace embedshard::server {
namespace {

// Each has a thread on shard 0, for as long as the process runs.
constexpr size_t kMostNamespaces = 1024;

}  // namespace

Checkpointers::Checkpointers(const std::string& directory, FileSystem& files, ShardState& state,
                             int replica, bool follows_resizes)
    : shard_(state.shard()),
      root_(directory, files),
      folder_(root_, state, replica, follows_resizes),
      shared_{directory, files, state, folder_},
      default_(Add(kDefaultNamespace)),
      every_(Add(kEveryNamespace)) {}

Checkpointer& Checkpointers::Add(const Namespace& space) {
  return *(all_[space] = std::make_unique<Checkpointer>(space, shared_));
}

absl::StatusOr<Checkpointer*> Checkpointers::Of(const Namespace& space, bool may_add) {
  MutexLock lock(mutex_);
  if (const auto found = all_.find(space); found != all_.end()) return found->second.get();
  if (!may_add) return absl::NotFoundError(absl::StrFormat("namespace '%s' has no tables", space));
  if (all_.size() > kMostNamespaces) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the shard has had %d namespaces since it started; reset those that are "
                        "done with, and restart it",
                        kMostNamespaces));
  }
  Checkpointer& added = Add(space);
  lock.unlock();
  added.Survey().IgnoreError();  // Its first save or restore will say what is wrong.
  return &added;
}

Checkpointers::Map Checkpointers::All() const {
  Map all;
  const MutexLock lock(mutex_);
  for (const auto& [space, own] : all_) all[space] = own.get();
  return all;
}

void Checkpointers::SurveyOthers() {
  for (const auto& [space, own] : All()) {
    if (own != &default_) own->Survey().IgnoreError();
  }
  for (const SharedTable& table : shard_.HeldTables()) Of(table->first()->space()).IgnoreError();
  for (const auto& [space, standing] : shard_.standings()) {
    if (!standing.needs_restore.empty()) Of(space).IgnoreError();
  }
}

absl::Status Checkpointers::LoadState(std::optional<uint64_t> incarnation) {
  if (!enabled()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(folder_.Repair());
  ES_RETURN_IF_ERROR(default_.Survey());  // A failure must come before the state is spent.
  ES_RETURN_IF_ERROR(folder_.Start(incarnation, default_.last_save()));
  SurveyOthers();
  return absl::OkStatus();
}

absl::Status Checkpointers::NoteServing(const Namespace& space) {
  ES_RETURN_IF_ERROR(Of(space).status());
  return enabled() ? folder_.NoteServing(space) : absl::OkStatus();
}

absl::Status Checkpointers::SaveState(const ShardFolder::Saved& as) {
  return enabled() ? folder_.Stop(as, default_.last_save()) : absl::OkStatus();
}

absl::StatusOr<ShardFolder::Saved> Checkpointers::BeginAsCopy(std::function<absl::Status()> fence) {
  if (!enabled()) return ShardFolder::Saved();
  shared_.fence = std::move(fence);
  ES_RETURN_IF_ERROR(folder_.Repair());
  return folder_.FindSaved();
}

void Checkpointers::TakeOver() {
  default_.Survey().IgnoreError();
  SurveyOthers();
  if (enabled() && shard_.layout_version() > 1) folder_.WriteMembership();
}

absl::Status Checkpointers::CheckAtRest(const Namespace& scope, uint64_t lease) {
  ES_ASSIGN_OR_RETURN(Checkpointer* const own, Of(scope));
  return own->CheckAtRest(lease);
}

void Checkpointers::EndResizeLease(const Namespace& scope) {
  if (const absl::StatusOr<Checkpointer*> own = Of(scope); own.ok()) (*own)->EndResizeLease();
}

void Checkpointers::WriteMembership() {
  if (enabled() && shard_.id().index == 0 && shared_.fence().ok()) folder_.WriteMembership();
}

void Checkpointers::NoteEmpty() {
  if (enabled() && shared_.fence().ok()) folder_.NoteEmpty(kEveryNamespace);
}

void Checkpointers::StepDown() {
  for (const auto& [space, own] : All()) own->StepDown();
}

void Checkpointers::Expire(Clock::time_point now) {
  for (const auto& [space, own] : All()) own->Expire(now);
}

void Checkpointers::Stop() {
  for (const auto& [space, own] : All()) own->Stop();
}

Checkpointers::Activity Checkpointers::ActivityOf(const Namespace& scope) const {
  Activity activity;
  for (const auto& [space, own] : All()) {
    if (space == scope) activity.last_checkpoint_time = own->last_save().time();
    if (!Covers(scope, space) && !Covers(space, scope)) continue;
    activity.paused |= own->paused();
    activity.saving |= own->saving();
    activity.paused_for = std::max(activity.paused_for, own->present_pause());
  }
  return activity;
}

Checkpointers::Totals Checkpointers::totals() const {
  std::set<Namespace> used;
  for (const SharedTable& table : shard_.HeldTables()) used.insert(table->first()->space());
  Totals totals{.last_checkpoint_time = INT64_MAX};
  for (const auto& [space, own] : All()) {
    totals.paused_seconds += own->paused_seconds();
    totals.damaged_checkpoints += own->damaged_checkpoints();
    if (!used.contains(space)) continue;
    totals.saves_fail |= !own->last_save().result().ok();
    totals.last_checkpoint_time = std::min(totals.last_checkpoint_time, own->last_save().time());
  }
  if (totals.last_checkpoint_time == INT64_MAX)
    totals.last_checkpoint_time = default_.last_save().time();
  return totals;
}

}  // namespace embedshard::server
