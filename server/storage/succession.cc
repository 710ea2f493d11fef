#include "server/storage/succession.h"

#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/storage/eviction.h"
#include "server/storage/fatal.h"
#include "table/checks.h"

namespace embedshard::server {

size_t Succession::KeptFields() const {
  const TableDefinition& next = heir_.definition();
  return next.optimizer.kind == old_->definition().optimizer.kind ? FieldsOf(next).size() : 1;
}

absl::Status Succession::MakeRoom(wire::Work& work) {
  if (!old_->allocated()) return absl::AbortedError("the table has been dropped or restored");
  Storage& storage = old_->storage();
  if (storage.keys && heir_.definition().may_refuse() &&
      storage.keys->live() > heir_.local_rows()) {
    return InTable(heir_.name(), absl::FailedPreconditionError(absl::StrFormat(
                                     "a shard has %d of its rows, and would have room for %d; give "
                                     "it a larger capacity, or let it evict",
                                     storage.keys->live(), heir_.local_rows())));
  }
  if (fresh_ == nullptr) {
    absl::StatusOr<std::unique_ptr<Storage>> fresh = heir_.NewStorage(work.backend());
    ES_RETURN_IF_ERROR(InTable(heir_.name(), fresh.status()));
    fresh_ = *std::move(fresh);
  }
  ES_RETURN_IF_ERROR(Fatal(work.backend().Wait()));
  const absl::Status grown = fresh_->rows.MakeRoomFor(storage.rows, KeptFields(), Slots());
  old_->FixView();
  ++TablePartition::moves_;
  return InTable(heir_.name(), grown);
}

absl::Status Succession::Prepare(wire::Work& work) {
  ES_RETURN_IF_ERROR(MakeRoom(work));
  if (!old_->cached()) return absl::OkStatus();
  return VacateCache(*old_, old_->storage().cache->directory.slots(), work);
}

absl::Status Succession::Complete(wire::Work& work) {
  kernels::Backend& backend = work.backend();
  const int64_t slots = Slots();
  const size_t kept = KeptFields();
  const int64_t steps = step_.value_or(old_->counters().step) - old_->counters().step;
  const int64_t first_new = heir_.keyed() ? slots : old_->rows_with_ids();
  heir_.storage_ = old_->Free();
  old_.reset();

  Storage& storage = *heir_.storage_;
  ES_RETURN_IF_ERROR(Fatal(fresh_->rows.TakeOver(storage.rows, kept, slots, backend)));
  storage.rows = std::move(fresh_->rows);
  storage.cache = std::move(fresh_->cache);
  fresh_.reset();
  heir_.ForgetChanges();
  if (storage.keys) ES_RETURN_IF_ERROR(Fatal(storage.keys->Alter(heir_.local_rows(), steps)));
  if (storage.candidates) {
    ES_RETURN_IF_ERROR(Fatal(storage.candidates->Alter(heir_.footprint().most_candidates, steps)));
  }
  heir_.FixView();
  heir_.Publish();

  kernels::TableView view = heir_.Describe();
  storage.rows.Describe(view);
  view.ids.rows = nullptr;
  const Initializer& init = heir_.definition().init;
  if (kept < FieldsOf(heir_.definition()).size()) {
    ES_RETURN_IF_ERROR(
        Fatal(backend.InitializeSlots({{{.table = view, .init = init, .keeps_weights = true}}})));
  }
  return Fatal(backend.InitializeSlots({{{.table = view, .init = init, .first = first_new}}}));
}

}  // namespace embedshard::server
