// A Shard's part in a resize or an alter: it keeps the next tables beside the present ones.

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "server/engine/shard.h"
#include "server/storage/succession.h"

namespace embedshard::server {

absl::Status Shard::BeginLayout(std::span<const SharedTable> next, bool joins, Timing& timing) {
  TableMap tables;
  std::vector<std::shared_ptr<TablePartition>> fresh;
  for (const SharedTable& table : next) {
    tables[{table->first()->space(), table->first()->name()}] = table;
    for (const std::shared_ptr<TablePartition>& partition : table->partitions) {
      if (partition->arriving() && !Keeps(*partition)) fresh.push_back(partition);
    }
  }
  // One at a time, so that steps go on in between.
  for (const std::shared_ptr<TablePartition>& partition : fresh) {
    // Such a one queues no work, and its memory may take seconds to get.
    Succession* const succession = partition->succession();
    if (succession == nullptr && !partition->keyed() && !partition->cached() &&
        partition->Allocate(*backend_, /*initialize=*/false).ok()) {
      partition->Publish();
      continue;
    }
    const absl::Status status = Hold({}, timing, [&](wire::Work& work) {
      return succession != nullptr ? succession->MakeRoom(work)
                                   : Allocate(*partition, /*initialize=*/false);
    });
    if (status.ok()) continue;
    FreeLater(fresh);
    return status;
  }
  MeasureUsage();
  const MutexLock lock(mutex_);
  if (joins) tables_ = tables;
  next_tables_ = std::move(tables);
  return absl::OkStatus();
}

absl::Status Shard::PrepareHeirs(wire::Work& work) const {
  for (const SharedTable& next : HeldTables(/*next=*/true)) {
    for (const std::shared_ptr<TablePartition>& partition : next->partitions) {
      if (Succession* const own = partition->succession()) ES_RETURN_IF_ERROR(own->Prepare(work));
    }
  }
  return absl::OkStatus();
}

absl::Status Shard::PrepareLayout(Timing& timing) {
  return Hold({}, timing, [&](wire::Work& work) { return PrepareHeirs(work); });
}

absl::Status Shard::CommitLayout(const v1::Membership& membership, const Namespace& scope,
                                 Timing& timing) {
  std::vector<std::shared_ptr<TablePartition>> left = Tables();
  ES_RETURN_IF_ERROR(Hold({}, timing, [&](wire::Work& work) -> absl::Status {
    ES_RETURN_IF_ERROR(tally_.Collect());
    ES_RETURN_IF_ERROR(PrepareHeirs(work));  // A copy that is being filled has had rows since.
    for (const SharedTable& next : HeldTables(/*next=*/true)) {
      const TablePartition& first = *next->first();
      ES_ASSIGN_OR_RETURN(const SharedTable now,
                          FindHeld(first.name(), first.instance(), first.space()));
      const int64_t step = now->first()->counters().step;
      const bool changed = now->changed();
      for (const std::shared_ptr<TablePartition>& partition : next->partitions) {
        partition->counters().step = step;
        if (Succession* const succession = partition->succession()) {
          partition->counters().step = succession->step().value_or(step);
          ES_RETURN_IF_ERROR(succession->Complete(work));
          partition->set_succession(nullptr);
        }
        partition->counters().changed = changed;
        partition->set_arriving(false);
        partition->set_alone(membership.shard_count() == 1);
        if (scope == kEveryNamespace) partition->RestartTraffic();
      }
    }
    SetMembership(membership);
    const MutexLock lock(mutex_);
    std::erase_if(tables_, [&](const auto& entry) { return Covers(scope, entry.first.first); });
    tables_.merge(std::exchange(next_tables_, {}));
    ++drops_;
    standings_.try_emplace(scope, standings_.at(kEveryNamespace));
    for (auto& [space, standing] : standings_) standing.epoch += Covers(scope, space) ? 1 : 0;
    return absl::OkStatus();
  }));
  std::erase_if(left, [&](const auto& partition) { return Keeps(*partition); });
  FreeLater(std::move(left));
  return absl::OkStatus();
}

absl::Status Shard::DropLayout(Timing& timing) {
  std::vector<std::shared_ptr<TablePartition>> unwanted;
  ES_RETURN_IF_ERROR(Hold({}, timing, [&](wire::Work& /*work*/) {
    const MutexLock lock(mutex_);
    for (const auto& [key, table] : std::exchange(next_tables_, {})) {
      for (const std::shared_ptr<TablePartition>& partition : table->partitions) {
        if (partition->arriving()) unwanted.push_back(partition);
      }
      if (const auto own = tables_.find(key);
          own != tables_.end() && own->second == table && table->first()->arriving()) {
        tables_.erase(own);
      }
    }
    return absl::OkStatus();
  }));
  FreeLater(std::move(unwanted));
  return absl::OkStatus();
}

// Giving gigabytes back to a GPU takes a while, which is not to lengthen a pause.
void Shard::FreeLater(std::vector<std::shared_ptr<TablePartition>> partitions) {
  follower_.Post([this, partitions = std::move(partitions)] {
    for (const std::shared_ptr<TablePartition>& partition : partitions) {
      std::unique_ptr<Storage> storage;
      Timing ignored;
      Hold({}, ignored, [&](wire::Work& /*work*/) {
        storage = partition->Free();
        partition->set_succession(nullptr);
        return absl::OkStatus();
      }).IgnoreError();
    }
    MeasureUsage();
  });
}

}  // namespace embedshard::server
