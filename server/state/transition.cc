#include "server/state/transition.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "table/checks.h"
#include "wire/checkpoint_name.h"
#include "wire/table_codec.h"

namespace embedshard::server {

v1::Inheritance InheritanceOf(const Shard& shard) {
  v1::Inheritance inheritance;
  for (const SharedTable& table : shard.HeldTables()) {
    v1::Inheritance::Table& own = *inheritance.add_tables();
    own.set_step(table->first()->counters().step);
    own.set_changed(table->changed());
  }
  *inheritance.mutable_namespaces() = Encode(shard.standings());
  return inheritance;
}

std::shared_ptr<const v1::ResizePlan> Transition::plan() const {
  const MutexLock lock(mutex_);
  return plan_;
}

absl::Status Transition::CheckCurrent(const v1::ResizePlan& plan) const {
  if (shard_.id().index >= plan.shard_count()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(shard_.CheckCurrent(0, plan.space()));
  const auto same = [](const SharedTable& own, const v1::ResizePlan::Table& planned) {
    return own->first()->name() == planned.definition().name() &&
           own->first()->space() == planned.space() &&
           own->first()->instance() == planned.instance();
  };
  if (shard_.id().count == plan.shard_count() && shard_.layout_version() < plan.next().version() &&
      (shard_.id().index != 0 || shard_.epoch(plan.space()) == plan.epoch()) &&
      std::ranges::equal(shard_.TablesIn(plan.space()), plan.tables(), same) &&
      std::ranges::all_of(shard_.HeldTables(/*next=*/true), [&](const SharedTable& next) {
        return std::ranges::all_of(next->partitions, [&](auto& own) { return shard_.Keeps(*own); });
      })) {
    return absl::OkStatus();
  }
  return absl::AbortedError(
      "a table has been created, dropped or restored since the plan was made");
}

absl::StatusOr<std::vector<SharedTable>> Transition::TablesOf(const v1::ResizePlan& plan) const {
  const ShardId id{shard_.id().index, plan.next().shard_count()};
  std::vector<SharedTable> tables;
  for (const v1::ResizePlan::Table& table : plan.tables()) {
    ES_ASSIGN_OR_RETURN(TableDefinition definition, wire::Decode(table.definition()));
    ES_RETURN_IF_ERROR(CheckNamespace(table.space()));
    const SharedTable now =
        shard_.FindHeld(definition.name, table.instance(), table.space()).value_or(nullptr);
    const bool on_gpu = !shard_.backend().is_host();
    // Marked here, as a partition that stays may be dropped before the others are allocated.
    const auto add = [&](const SharedTable& next) {
      for (const std::shared_ptr<TablePartition>& partition : next->partitions) {
        if (now == nullptr || !now->Has(*partition)) partition->set_arriving(true);
      }
      tables.push_back(next);
    };
    if (plan.space() != kEveryNamespace) {
      if (now == nullptr)
        return absl::AbortedError("a table has been dropped since the plan was made");
      if (table.alter())
        ES_RETURN_IF_ERROR(CheckAlteration(now->first()->definition(), definition));
      ES_RETURN_IF_ERROR(CheckFirstStep(table.step()));
      const auto step = table.has_step() ? std::optional(table.step()) : std::nullopt;
      add(table.alter() ? HeldTable::Alter(*now, definition, step, on_gpu) : now);
      continue;
    }
    if (now != nullptr) definition = now->first()->definition();
    ES_ASSIGN_OR_RETURN(TableLayout layout, wire::Decode(table.layout(), definition, id.count));
    if (!id.is_member()) continue;
    add(HeldTable::Make(table.space(), definition, table.instance(), std::move(layout), id, on_gpu,
                        now.get()));
  }
  return tables;
}

absl::Status Transition::Begin(const v1::ResizePlan& plan, Timing& timing) {
  if (this->plan() != nullptr) return absl::AbortedError("another resize is under way");
  const bool joins = shard_.id().index >= plan.shard_count();
  if (joins && !shard_.HeldTables().empty()) {
    return absl::AbortedError("it has been given a table meanwhile");
  }
  if (plan.tables_size() > shard_.limits().tables) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the fleet has %d tables, and the shard takes %d (--max_tables)",
                        plan.tables_size(), shard_.limits().tables));
  }
  ES_ASSIGN_OR_RETURN(const std::vector<SharedTable> tables, TablesOf(plan));
  joining_ = joins;
  if (const absl::Status begun = shard_.BeginLayout(tables, joins, timing); !begun.ok()) {
    joining_ = false;
    return begun;
  }
  if (joins) {
    writers_.Clear();
    shard_.SetStandings({{kEveryNamespace, {plan.epoch()}}});
  }
  const MutexLock lock(mutex_);
  plan_ = std::make_shared<v1::ResizePlan>(plan);
  return absl::OkStatus();
}

absl::Status Transition::Prepare(const v1::Inheritance& inheritance, Timing& timing) {
  const std::shared_ptr<const v1::ResizePlan> own = plan();
  if (own == nullptr) return absl::AbortedError("the resize has been given up");
  if (joining_) {
    const std::vector<SharedTable> tables = shard_.HeldTables();
    if (std::ssize(tables) != inheritance.tables_size()) {
      return absl::InvalidArgumentError("want a step for each table of the plan");
    }
    for (int i = 0; i < inheritance.tables_size(); ++i) {
      tables[i]->first()->counters().step = inheritance.tables(i).step();
      tables[i]->first()->counters().changed = inheritance.tables(i).changed();
    }
    shard_.SetStandings(Decode(inheritance.namespaces()));
  }
  ES_RETURN_IF_ERROR(shard_.PrepareLayout(timing));
  writers_.TurnAway(own->space());
  prepared_ = true;
  return absl::OkStatus();
}

absl::Status Transition::End(bool commit, Timing& timing) {
  const std::shared_ptr<const v1::ResizePlan> own = plan();
  if (own == nullptr) return absl::OkStatus();
  if (commit && !prepared_) return absl::FailedPreconditionError("the shard has not been prepared");
  ES_RETURN_IF_ERROR(commit ? shard_.CommitLayout(own->next(), own->space(), timing)
                            : shard_.DropLayout(timing));
  if (commit ? !shard_.id().is_member() : joining_.load()) {
    writers_.Clear();
  } else if (commit) {
    ES_RETURN_IF_ERROR(writers_.Rebind(own->space()));
  }
  // A client of the fleet must not take it for the shard that it was to be.
  if (!commit && joining_) {
    shard_.SetStandings({{kEveryNamespace, {own->next().resize()}}});
  }
  prepared_ = joining_ = false;
  const MutexLock lock(mutex_);
  plan_.reset();
  return absl::OkStatus();
}

}  // namespace embedshard::server
