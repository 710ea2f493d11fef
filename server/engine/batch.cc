#include "server/engine/batch.h"

#include <utility>

#include "base/status_macros.h"

namespace embedshard::server {

Batch::Batch(const Op& op) : memory_(op.memory) {
  std::vector<int32_t> places(op.tables.size(), -1);
  members_.reserve(op.tables.size());
  fixed_views_.reserve(op.tables.size());
  features_.reserve(op.features.size());
  origins_.reserve(op.features.size());
  for (int32_t origin = 0; origin < std::ssize(op.features); ++origin) {
    const kernels::Feature& feature = op.features[origin];
    if (feature.outputs() == 0) continue;
    int32_t& place = places[feature.table];
    if (place < 0) {
      place = static_cast<int32_t>(members_.size());
      const TablePartition& table = *(members_.emplace_back().table = op.tables[feature.table]);
      any_mapped_ |= table.mapped();
      if (!any_mapped_) fixed_views_.push_back(table.fixed_view());
    }
    members_[place].features.push_back(static_cast<int32_t>(features_.size()));
    members_[place].id_count += feature.ids.size();
    members_[place].outputs += feature.outputs();
    features_.emplace_back(feature).table = place;
    origins_.push_back(origin);
  }
}

absl::Status Batch::Number(bool all, wire::Work& work,
                           absl::FunctionRef<absl::Status()> meanwhile) {
  struct List {
    Member* member;
    int64_t* joined = nullptr;
    int64_t* unique = nullptr;
  };
  if (!all && !any_mapped_) return absl::OkStatus();
  std::vector<List> lists;
  for (Member& member : members_) {
    if (!member.numbered && (all || member.mapped())) lists.push_back({&member});
  }
  if (lists.empty()) return absl::OkStatus();

  kernels::Carving kept;
  kernels::Carving passing;
  for (List& list : lists) {
    kept.Add(list.unique, list.member->id_count);
    kept.Add(list.member->inverse, list.member->id_count);
    if (list.member->table->keyed()) kept.Add(list.member->found.slots, list.member->id_count);
    if (list.member->features.size() > 1) passing.Add(list.joined, list.member->id_count);
  }
  kernels::DistinctCount* counts = nullptr;
  passing.Add(counts, std::ssize(lists));
  ES_RETURN_IF_ERROR(work.Borrow(kept, &memory_));
  ES_RETURN_IF_ERROR(work.Borrow(passing));
  ES_ASSIGN_OR_RETURN(const auto results, work.Pinned<kernels::DistinctCount>(lists.size()));

  std::vector<kernels::Operation> joins;
  std::vector<kernels::Deduplication> calls;
  for (const auto& [member, joined, unique] : lists) {
    IndexView ids = features_[member->features[0]].ids;
    if (joined != nullptr) {
      ids = {joined, member->id_count};
      int64_t* next = joined;
      for (const int32_t f : member->features) {
        joins.emplace_back(kernels::MapIds{features_[f].ids, next});
        next += features_[f].ids.size();
      }
    }
    calls.push_back({.ids = ids,
                     .unique = unique,
                     .inverse = member->inverse,
                     .sought = MaybeId::Of(member->table->padding()),
                     .result = counts + calls.size()});
  }
  ES_RETURN_IF_ERROR(work.backend().Run(joins));
  ES_RETURN_IF_ERROR(work.backend().DeduplicateAndWait(calls, [&] {
    for (size_t i = 0; i < lists.size(); ++i) {
      lists[i].member->distinct = {lists[i].unique, lists[i].member->id_count};
      lists[i].member->distinct_count = &counts[i].count;
    }
    const absl::Status queued = meanwhile();
    for (const List& list : lists) list.member->distinct_count = nullptr;
    ES_RETURN_IF_ERROR(queued);
    return work.backend().Copy(counts, results.data(), results.size_bytes());
  }));
  for (size_t i = 0; i < lists.size(); ++i) {
    Member& member = *lists[i].member;
    member.numbered = true;
    member.distinct = {lists[i].unique, results[i].count};
    member.padding_place = {results[i].sought_place, results[i].sought_place >= 0};
  }
  return absl::OkStatus();
}

void Batch::Rename(const Member& member, const int32_t* ids,
                   std::span<kernels::Feature> features) const {
  for (const int32_t f : member.features) {
    features[f].ids = {ids, features_[f].ids.size()};
    ids += features_[f].ids.size();
  }
}

Batch::Views::Views(const Batch& batch) : batch_(&batch) {
  if (!batch.any_mapped_ && batch.moves_ == TablePartition::moves()) return;
  features_ = batch.features_;
  tables_.reserve(batch.members_.size());
  for (const Member& member : batch.members_) tables_.push_back(member.table->View());
}

kernels::Batch Batch::Views::get() const {
  if (!tables_.empty()) return {tables_, features_};
  return {batch_->fixed_views_, batch_->features_};
}

Batch::Views Batch::ForApply() const {
  Views views(*this);
  for (size_t i = 0; any_mapped_ && i < members_.size(); ++i) {
    const Member& member = members_[i];
    kernels::TableView& view = views.tables()[i];
    if (member.table->keyed()) {
      view.weights.rows = member.distinct.size();
      view.padding_row = member.padding_place.id;
      Rename(member, member.inverse, views.features());
    } else {
      view.weights.rows = member.table->local_rows();
      view.padding_row = member.table->padding().value_or(kernels::kNoPadding);
    }
  }
  return views;
}

absl::StatusOr<const kernels::Plan*> Batch::Sort(kernels::PlanPool& plans,
                                                 kernels::Backend& backend) {
  if (plan_ != nullptr) return plan_.get();
  std::shared_ptr<kernels::Plan> plan = plans.Borrow(backend);
  ES_RETURN_IF_ERROR(backend.MakePlan(ForApply().get(), *plan));
  plan_ = std::move(plan);
  return plan_.get();
}

}  // namespace embedshard::server
