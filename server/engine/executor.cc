#include "server/engine/executor.h"

#include <chrono>
#include <numeric>
#include <utility>

#include "base/status_macros.h"
#include "server/engine/slots.h"
#include "server/storage/eviction.h"
#include "server/storage/fatal.h"

namespace embedshard::server {
namespace {

using Purpose = Slots::Purpose;

Batch& BatchOf(Op& op) {
  if (op.batch == nullptr) op.batch = std::make_shared<Batch>(op);
  return *op.batch;
}

// Each member's place among the op's tables. A ticket's batch comes from another op.
std::vector<size_t> PlacesOfMembers(const Op& op) {
  const Batch& batch = *op.batch;
  std::vector<size_t> places(batch.members().size());
  for (size_t f = 0; f < batch.features().size(); ++f) {
    places[batch.features()[f].table] = op.features[batch.origins()[f]].table;
  }
  return places;
}

absl::StatusOr<Batch::Views> Locate(Slots& slots) {
  ES_RETURN_IF_ERROR(slots.FindRows());
  ES_RETURN_IF_ERROR(slots.FillSlots());
  return slots.ForLookup();
}

// Rows have changed by now, and a lack of memory only puts eviction off.
absl::Status Trim(Op& op, wire::Work& work) {
  const absl::Status status = TrimKeys(op.tables, work);
  op.eviction_put_off = absl::IsResourceExhausted(status);
  return op.eviction_put_off ? absl::OkStatus() : status;
}

// The distinct rows' gradients are summed into small tables, and one number a row comes back.
absl::StatusOr<std::vector<double>> SquaredNorms(const UpdateOp& op, kernels::PlanPool& plans,
                                                 wire::Work& work) {
  Batch& batch = *op.batch;
  ES_RETURN_IF_ERROR(batch.Number(/*all=*/true, work));
  std::vector<kernels::Feature> features(batch.features().begin(), batch.features().end());
  std::vector<MatrixView> sums;
  size_t rows = 0;
  for (const Batch::Member& member : batch.members()) {
    batch.Rename(member, member.inverse, features);
    sums.push_back({.rows = member.distinct.size(), .cols = member.table->definition().dim});
    rows += member.distinct.size();
  }
  kernels::Carving carving;
  for (MatrixView& sum : sums) carving.Add(sum);
  ES_RETURN_IF_ERROR(work.Borrow(carving));
  ES_ASSIGN_OR_RETURN(const std::span<double> squares, work.Pinned<double>(rows));

  std::vector<kernels::TableView> tables;
  std::vector<kernels::Operation> squarings;
  double* next = squares.data();
  for (const Batch::Member& member : batch.members()) {
    const MatrixView& sum = sums[tables.size()];
    tables.push_back({.weights = sum, .padding_row = member.padding_place.id});
    squarings.emplace_back(kernels::SquareRows{static_cast<float*>(sum.data), sum.rows, sum.cols,
                                               std::exchange(next, next + sum.rows)});
  }
  kernels::Backend& backend = work.backend();
  const std::shared_ptr<kernels::Plan> plan = plans.Borrow(backend);
  ES_RETURN_IF_ERROR(backend.MakePlan({tables, features}, *plan));
  ES_RETURN_IF_ERROR(
      backend.SumGradients({tables, features}, *plan, batch.Pick(op.gradients), sums));
  ES_RETURN_IF_ERROR(backend.Run(squarings));
  ES_RETURN_IF_ERROR(backend.Wait());

  std::vector<double> norms(op.tables.size(), 0);
  const std::vector<size_t> places = PlacesOfMembers(op);
  next = squares.data();
  for (size_t i = 0; i < tables.size(); ++i) {
    if (tables[i].padding_row >= 0) next[tables[i].padding_row] = 0;  // It has no sum.
    norms[places[i]] = std::accumulate(next, next + sums[i].rows, 0.0);
    next += sums[i].rows;
  }
  return norms;
}

absl::Status ApplyGradients(UpdateOp& op, kernels::PlanPool& plans, Tally& tally,
                            wire::Work& work) {
  Batch& batch = BatchOf(op);
  if (batch.members().empty()) return absl::OkStatus();
  Slots slots(batch, Purpose::kUpdate, work);
  ES_RETURN_IF_ERROR(slots.FindRows());
  if (!op.staged) ES_RETURN_IF_ERROR(slots.Reserve().status());
  ES_RETURN_IF_ERROR(slots.FillSlots());
  ES_ASSIGN_OR_RETURN(const kernels::Plan* const plan, batch.Sort(plans, work.backend()));

  const std::vector<size_t> places = PlacesOfMembers(op);
  ES_ASSIGN_OR_RETURN(Tally::Counts* const counts, tally.For(batch.members()));
  std::vector<kernels::TableStep> steps;
  steps.reserve(places.size());
  for (const size_t place : places) {
    steps.push_back({.lr = op.learning_rates[place],
                     .number = op.tables[place]->counters().step + 1,
                     .gradient_scale = op.gradient_scales[place],
                     .rows_updated = &counts[steps.size()].rows_updated,
                     .non_finite_rows = &counts[steps.size()].non_finite_rows});
  }
  ES_RETURN_IF_ERROR(
      work.backend().Apply(slots.ForApply().get(), *plan, batch.Pick(op.gradients), steps));
  ES_RETURN_IF_ERROR(slots.Settle(/*admit=*/true));
  for (const Batch::Member& member : batch.members()) {
    AddAsHolder(member.table->counters().ids_updated, member.id_count);
    AddAsHolder(member.table->counters().rows_passed, member.outputs);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunLookup(LookupOp& op, wire::Work& work) {
  Batch& batch = BatchOf(op);
  if (batch.members().empty()) return absl::OkStatus();
  Slots slots(batch, Purpose::kLookup, work);
  ES_ASSIGN_OR_RETURN(const Batch::Views located, Locate(slots));
  ES_RETURN_IF_ERROR(work.backend().Lookup(located.get(), batch.Pick(op.outputs)));
  for (const Batch::Member& member : batch.members()) {
    AddAsHolder(member.table->counters().ids_looked_up, member.id_count);
    AddAsHolder(member.table->counters().rows_passed, member.outputs);
  }
  if (!op.will_update) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(op.will_update, slots.PromiseRoom(op.promises));
  return absl::OkStatus();
}

absl::Status RunUpdate(UpdateOp& op, kernels::PlanPool& plans, Tally& tally, wire::Work& work) {
  const absl::Status applied = ApplyGradients(op, plans, tally, work);
  if (absl::IsResourceExhausted(applied)) {  // Gives another attempt all the memory that is idle.
    ES_RETURN_IF_ERROR(Fatal(work.backend().Wait()));
    ES_RETURN_IF_ERROR(tally.Collect());
    work.pools().Trim(std::chrono::seconds(0));
    plans.Clear();
  }
  ES_RETURN_IF_ERROR(applied);
  if (op.batch->any_mapped()) op.stream.reset();
  if (!op.stream) ES_RETURN_IF_ERROR(tally.Collect(/*in_update=*/true));
  op.steps.reserve(op.tables.size());
  for (const std::shared_ptr<TablePartition>& table : op.tables) {
    if (!table->counters().changed) table->counters().changed = true;  // A store costs far more.
    op.steps.push_back(AddAsHolder(table->counters().step, 1));
  }
  return Trim(op, work);
}

absl::Status RunStage(UpdateOp& op, std::vector<double>* squared_norms, kernels::PlanPool& plans,
                      wire::Work& work) {
  // It makes a promise of its own, in place of its lookups'.
  for (const std::shared_ptr<Promise>& promise : std::exchange(op.promises, {})) promise->Release();
  Slots slots(BatchOf(op), Purpose::kStage, work);
  ES_RETURN_IF_ERROR(slots.FindRows());
  ES_ASSIGN_OR_RETURN(op.claims.emplace_back(), slots.Reserve());
  ES_RETURN_IF_ERROR(slots.PromiseRoom(op.promises).status());
  op.staged = true;
  if (squared_norms != nullptr) {
    ES_ASSIGN_OR_RETURN(*squared_norms, SquaredNorms(op, plans, work));
  }
  return absl::OkStatus();
}

absl::Status RunRead(RowsOp& op, wire::Work& work) {
  Batch& batch = BatchOf(op);
  if (batch.members().empty()) return absl::OkStatus();
  Slots slots(batch, Purpose::kRead, work);
  ES_ASSIGN_OR_RETURN(const Batch::Views located, Locate(slots));
  std::vector<kernels::RowCopy> copies;
  for (const auto& [field, values] : op.fields) {
    copies.push_back(
        {op.tables[0]->storage().slots().View(field), values, located.get().features[0].ids});
  }
  return work.backend().CopyRows(copies);
}

absl::Status CheckRoomToWrite(RowsOp& op, wire::Work& work) {
  Batch& batch = BatchOf(op);
  if (batch.members().empty()) return absl::OkStatus();
  Slots slots(batch, Purpose::kWrite, work);
  ES_RETURN_IF_ERROR(slots.FindRows());
  return slots.Reserve().status();
}

absl::Status RunWrite(RowsOp& op, wire::Work& work) {
  if (op.make_room_after) {
    Slots slots(BatchOf(op), Purpose::kWrite, work);
    ES_RETURN_IF_ERROR(slots.FindRows());
    ES_ASSIGN_OR_RETURN(op.new_ids, slots.MakeRoomToWrite(*op.make_room_after));
    return absl::OkStatus();
  }
  TablePartition& table = *op.tables[0];
  if (Batch& batch = BatchOf(op); !batch.members().empty()) {
    Slots slots(batch, Purpose::kWrite, work);
    ES_RETURN_IF_ERROR(slots.FindRows());
    if (!op.only_existing) ES_RETURN_IF_ERROR(slots.Reserve().status());
    ES_RETURN_IF_ERROR(slots.FillSlots());
    ES_ASSIGN_OR_RETURN(const Batch::Views located, slots.ForLookup());
    std::vector<kernels::RowCopy> copies;
    for (const auto& [field, values] : op.fields) {
      copies.push_back(
          {values, table.storage().slots().View(field), op.places, located.get().features[0].ids});
    }
    ES_RETURN_IF_ERROR(work.backend().CopyRows(copies));
    ES_RETURN_IF_ERROR(slots.Settle(/*admit=*/!op.only_existing));
  }
  if (op.only_existing) return absl::OkStatus();
  table.counters().changed = true;
  return Trim(op, work);
}

}  // namespace embedshard::server
