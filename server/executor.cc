#include "server/executor.h"

#include <chrono>
#include <numeric>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "kernels/status_macros.h"
#include "server/eviction.h"
#include "server/fatal.h"
#include "server/log.h"
#include "server/slots.h"

namespace embedshard::server {
namespace {

using Purpose = Slots::Purpose;

Batch& BatchOf(Job& job) {
  if (job.batch == nullptr) job.batch = std::make_shared<Batch>(job);
  return *job.batch;
}

// Each member's place among the job's tables. A ticket's batch comes from another job.
std::vector<size_t> PlacesOfMembers(const Job& job) {
  absl::flat_hash_map<const Table*, size_t> places;
  for (size_t i = 0; i < job.tables.size(); ++i) places[job.tables[i].get()] = i;
  std::vector<size_t> result;
  for (const Batch::Member& member : job.batch->members()) {
    result.push_back(places.at(member.table.get()));
  }
  return result;
}

absl::StatusOr<Batch::Sortable> Locate(Slots& slots) {
  ES_RETURN_IF_ERROR(slots.FindRows());
  ES_RETURN_IF_ERROR(slots.FillSlots());
  return slots.ForLookup();
}

// Rows have changed by now, and a lack of memory only puts eviction off.
absl::Status Trim(const Job& job, wire::Work& work) {
  const absl::Status status = TrimKeys(job.tables, work);
  return absl::IsResourceExhausted(status) ? absl::OkStatus() : status;
}

// The distinct rows' gradients are summed into small tables, and one number a row comes back.
absl::StatusOr<std::vector<double>> SquaredNorms(const UpdateJob& job, PlanPool& plans,
                                                 wire::Work& work) {
  Batch& batch = *job.batch;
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
  ES_ASSIGN_OR_RETURN(const std::span<double> squares, work.Staged<double>(rows));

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
      backend.SumGradients({tables, features}, *plan, batch.Pick(job.gradients), sums));
  ES_RETURN_IF_ERROR(backend.Run(squarings));
  ES_RETURN_IF_ERROR(backend.Wait());

  std::vector<double> norms(job.tables.size(), 0);
  const std::vector<size_t> places = PlacesOfMembers(job);
  next = squares.data();
  for (size_t i = 0; i < tables.size(); ++i) {
    if (tables[i].padding_row >= 0) next[tables[i].padding_row] = 0;  // It has no sum.
    norms[places[i]] = std::accumulate(next, next + sums[i].rows, 0.0);
    next += sums[i].rows;
  }
  return norms;
}

void CountNonFiniteRows(Table& table, int64_t rows) {
  constexpr int64_t kSecondsBetweenWarnings = 60;
  if (rows == 0) return;
  Table::Counters& counters = table.counters();
  counters.non_finite_rows += rows;
  const int64_t now = std::chrono::steady_clock::now().time_since_epoch() / std::chrono::seconds(1);
  if (now < counters.next_non_finite_warning) return;
  counters.next_non_finite_warning = now + kSecondsBetweenWarnings;
  Log(Level::kWarning,
      absl::StrFormat("table '%s': step %d left %d rows as they were (%d so far), because their "
                      "weights or optimizer state would not be finite; check the gradients' size "
                      "and the learning rate, and overwrite any row that is not finite already",
                      table.name(), counters.step + 1, rows, counters.non_finite_rows.load()));
}

absl::Status ApplyGradients(UpdateJob& job, PlanPool& plans, wire::Work& work) {
  Batch& batch = BatchOf(job);
  if (batch.members().empty()) return absl::OkStatus();
  Slots slots(batch, Purpose::kUpdate, work);
  ES_RETURN_IF_ERROR(slots.FindRows());
  if (!job.staged) ES_RETURN_IF_ERROR(slots.Reserve().status());
  ES_RETURN_IF_ERROR(slots.FillSlots());
  ES_ASSIGN_OR_RETURN(const kernels::Plan* const plan, batch.Sort(plans, work.backend()));

  // A table has two counts. Each takes two counters, of which the second stays 0.
  const std::vector<size_t> places = PlacesOfMembers(job);
  ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(4 * places.size()));
  std::vector<kernels::TableStep> steps;
  for (const size_t place : places) {
    uint64_t* const counts = reinterpret_cast<uint64_t*>(counters.on_device) + 2 * steps.size();
    steps.push_back({.lr = job.learning_rates[place],
                     .number = job.tables[place]->counters().step + 1,
                     .gradient_scale = job.gradient_scales[place],
                     .rows_updated = counts,
                     .non_finite_rows = counts + 1});
  }
  const auto [tables, features] = slots.ForApply();
  ES_RETURN_IF_ERROR(
      work.backend().Apply({tables, features}, *plan, batch.Pick(job.gradients), steps));
  ES_RETURN_IF_ERROR(slots.Settle(/*admit=*/true));
  ES_RETURN_IF_ERROR(Fatal(work.Read(counters)));
  for (size_t i = 0; i < places.size(); ++i) {
    Table::Counters& own = job.tables[places[i]]->counters();
    own.rows_updated += counters.values[4 * i];
    CountNonFiniteRows(*job.tables[places[i]], counters.values[4 * i + 2]);
    own.ids_updated += batch.members()[i].id_count;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunLookup(LookupJob& job, wire::Work& work) {
  Batch& batch = BatchOf(job);
  if (batch.members().empty()) return absl::OkStatus();
  Slots slots(batch, Purpose::kLookup, work);
  ES_ASSIGN_OR_RETURN(const Batch::Sortable located, Locate(slots));
  ES_RETURN_IF_ERROR(
      work.backend().Lookup({located.tables, located.features}, batch.Pick(job.outputs)));
  for (const Batch::Member& member : batch.members()) {
    member.table->counters().ids_looked_up += member.id_count;
  }
  if (!job.will_update) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(job.will_update, slots.PromiseRoom(job.promises));
  return absl::OkStatus();
}

absl::Status RunUpdate(UpdateJob& job, PlanPool& plans, wire::Work& work) {
  const absl::Status applied = ApplyGradients(job, plans, work);
  if (absl::IsResourceExhausted(applied)) {  // Gives another attempt all the memory that is idle.
    ES_RETURN_IF_ERROR(Fatal(work.backend().Wait()));
    work.pools().Trim(std::chrono::seconds(0));
    plans.Clear();
  }
  ES_RETURN_IF_ERROR(applied);
  for (const std::shared_ptr<Table>& table : job.tables) {
    table->counters().changed = true;
    job.steps.push_back(++table->counters().step);
  }
  return Trim(job, work);
}

absl::Status RunStage(UpdateJob& job, std::vector<double>* squared_norms, PlanPool& plans,
                      wire::Work& work) {
  // It makes a promise of its own, in place of its lookups'.
  for (const std::shared_ptr<Promise>& promise : std::exchange(job.promises, {}))
    promise->Release();
  Slots slots(BatchOf(job), Purpose::kStage, work);
  ES_RETURN_IF_ERROR(slots.FindRows());
  ES_ASSIGN_OR_RETURN(job.claims.emplace_back(), slots.Reserve());
  ES_RETURN_IF_ERROR(slots.PromiseRoom(job.promises).status());
  job.staged = true;
  if (squared_norms != nullptr) {
    ES_ASSIGN_OR_RETURN(*squared_norms, SquaredNorms(job, plans, work));
  }
  return absl::OkStatus();
}

absl::Status RunRead(RowsJob& job, wire::Work& work) {
  Batch& batch = BatchOf(job);
  if (batch.members().empty()) return absl::OkStatus();
  Slots slots(batch, Purpose::kRead, work);
  ES_ASSIGN_OR_RETURN(const Batch::Sortable located, Locate(slots));
  std::vector<kernels::RowCopy> copies;
  for (const auto& [field, values] : job.fields) {
    copies.push_back(
        {job.tables[0]->storage().slots().View(field), values, located.features[0].ids});
  }
  return work.backend().CopyRows(copies);
}

absl::Status RunWrite(RowsJob& job, wire::Work& work) {
  if (job.make_room_after) {
    Slots slots(BatchOf(job), Purpose::kWrite, work);
    ES_RETURN_IF_ERROR(slots.FindRows());
    ES_ASSIGN_OR_RETURN(job.new_ids, slots.MakeRoomToWrite(*job.make_room_after));
    return absl::OkStatus();
  }
  Table& table = *job.tables[0];
  if (Batch& batch = BatchOf(job); !batch.members().empty()) {
    Slots slots(batch, Purpose::kWrite, work);
    ES_RETURN_IF_ERROR(slots.FindRows());
    if (!job.only_existing) ES_RETURN_IF_ERROR(slots.Reserve().status());
    ES_RETURN_IF_ERROR(slots.FillSlots());
    ES_ASSIGN_OR_RETURN(const Batch::Sortable located, slots.ForLookup());
    std::vector<kernels::RowCopy> copies;
    for (const auto& [field, values] : job.fields) {
      copies.push_back(
          {values, table.storage().slots().View(field), job.places, located.features[0].ids});
    }
    ES_RETURN_IF_ERROR(work.backend().CopyRows(copies));
    ES_RETURN_IF_ERROR(slots.Settle(/*admit=*/!job.only_existing));
  }
  if (job.only_existing) return absl::OkStatus();
  table.counters().changed = true;
  return Trim(job, work);
}

}  // namespace embedshard::server
