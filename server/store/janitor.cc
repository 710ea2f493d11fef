#include "server/store/janitor.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "base/status_macros.h"
#include "server/store/file_checks.h"
#include "wire/stored/manifest.h"

namespace embedshard::server {

bool Janitor::Hold() {
  MutexLock lock(mutex_);
  held_ = true;
  while (deleting_) changed_.wait(lock);
  return std::exchange(tidy_, false);
}

void Janitor::Release() {
  const MutexLock lock(mutex_);
  held_ = false;
  due_ = true;
  changed_.notify_all();
}

void Janitor::Retain(Retention retention, const v1::Manifest& saved) {
  const MutexLock lock(mutex_);
  retentions_.push_back(std::move(retention));
  for (const auto& [path, file] : FilesOf(saved)) {
    if (absl::StartsWith(path, FilesFolder(saved.id()))) trusted_.insert(path);
  }
}

void Janitor::Await(Clock::time_point deadline) {
  MutexLock lock(mutex_);
  changed_.wait_until(lock, deadline, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !due_ || thread_.get_stop_token().stop_requested();
  });
}

void Janitor::Stop() {
  thread_.request_stop();
  Hold();
  changed_.notify_all();
}

void Janitor::Note(std::span<const Store::Entry> entries) {
  Survey survey;
  for (const Store::Entry& entry : entries) {
    survey.usable += entry.usable() ? 1 : 0;
    if (!entry.summary.ok() || !entry.damage.empty()) survey.damaged.push_back(entry.Info());
  }
  const MutexLock lock(mutex_);
  for (const v1::CheckpointInfo& info : survey.damaged) {
    if (std::ranges::count(survey_.damaged, info.name(), &v1::CheckpointInfo::name) > 0) continue;
    Log(Level::kError, absl::StrCat("checkpoint '", info.name(),
                                    "' cannot be restored: ", info.damage(), info.file_damage()));
  }
  survey_ = std::move(survey);
}

Janitor::Survey Janitor::survey() const {
  const MutexLock lock(mutex_);
  return survey_;
}

absl::StatusOr<std::vector<v1::SavedFile>> Janitor::Tidy(std::span<const Retention> retentions,
                                                         const std::set<std::string>& trusted) {
  ES_ASSIGN_OR_RETURN(std::vector<Store::Entry> entries, store_.List(Store::Reading::kSomeChanged));
  std::vector<v1::SavedFile> to_read;
  for (const Retention& retention : retentions) {
    RetentionPlan plan = PlanRetention(retention, entries, trusted, store_);
    if (to_read.empty()) to_read = std::move(plan.read);
    for (const std::string& name : plan.remove) {
      ES_RETURN_IF_ERROR(store_.Remove(name));
      std::erase_if(entries, [&](const Store::Entry& entry) { return entry.name == name; });
    }
  }
  Note(entries);
  if (to_read.empty()) ES_RETURN_IF_ERROR(store_.Sweep(entries));  // Or else the next round does.
  return to_read;
}

void Janitor::Run(const std::stop_token& stop) {
  MutexLock lock(mutex_);
  const auto may_work = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return due_ && !held_; };
  while (changed_.wait(lock, stop, may_work) && !stop.stop_requested()) {
    const std::vector<Retention> retentions = retentions_;
    const std::set<std::string> trusted = trusted_;
    deleting_ = true;
    lock.unlock();
    const absl::StatusOr<std::vector<v1::SavedFile>> to_read = Tidy(retentions, trusted);
    if (!to_read.ok()) {
      Log(Level::kWarning, "could not delete what no checkpoint needs", to_read.status());
    }
    lock.lock();
    deleting_ = false;
    tidy_ = to_read.ok() && to_read->empty();
    due_ = to_read.ok() && !to_read->empty();
    changed_.notify_all();
    if (!due_) {
      retentions_.clear();
      trusted_.clear();
      continue;
    }

    lock.unlock();
    Pacer pacer{stop};
    const absl::StatusOr<Damage> damage = CheckFiles(*to_read, store_, shard_.backend(), pacer);
    lock.lock();
    // After damage, this save has shown nothing to be safe to delete.
    if (!damage.ok() || !damage->empty()) {
      retentions_.erase(retentions_.begin(), retentions_.begin() + std::ssize(retentions));
      continue;
    }
    for (const v1::SavedFile& file : *to_read) trusted_.insert(file.path());
  }
}

}  // namespace embedshard::server
