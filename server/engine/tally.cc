#include "server/engine/tally.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/log/log.h"
#include "base/status_macros.h"
#include "server/storage/fatal.h"

namespace embedshard::server {
namespace {

void CountNonFiniteRows(TablePartition& table, int64_t rows, int64_t step, bool several) {
  constexpr int64_t kSecondsBetweenWarnings = 60;
  if (rows == 0) return;
  TablePartition::Counters& counters = table.counters();
  counters.non_finite_rows += rows;
  const int64_t now = std::chrono::steady_clock::now().time_since_epoch() / std::chrono::seconds(1);
  if (now < counters.next_non_finite_warning) return;
  counters.next_non_finite_warning = now + kSecondsBetweenWarnings;
  Log(Level::kWarning,
      absl::StrFormat("table '%s': %s%d left %d rows as they were (%d so far), "
                      "because their weights or optimizer state would not be finite; check the "
                      "gradients' size and the learning rate, and overwrite any row that is not "
                      "finite already",
                      table.name(), several ? "the steps up to " : "step ", step, rows,
                      counters.non_finite_rows.load()));
}

}  // namespace

absl::StatusOr<Tally::Counts*> Tally::For(std::span<const Batch::Member> members) {
  if (!std::ranges::equal(tables_, members, {}, {}, &Batch::Member::table)) {
    ES_RETURN_IF_ERROR(Collect());
    const size_t bytes = members.size() * sizeof(Counts);
    ES_ASSIGN_OR_RETURN(kernels::Loan on_host, pools_.pinned().Borrow(bytes));
    ES_ASSIGN_OR_RETURN(on_device_, pools_.device().Borrow(bytes));
    on_host_ = std::move(on_host);
    std::fill_n(on_host_->buffer.data<Counts>(), members.size(), Counts());
    ES_RETURN_IF_ERROR(pools_.backend().Copy(on_host_->data(), on_device_->data(), bytes));
    for (const Batch::Member& member : members) tables_.push_back(member.table);
  }
  ++updates_;
  return on_device_->buffer.data<Counts>();
}

absl::Status Tally::Collect(bool in_update) {
  if (tables_.empty()) return absl::OkStatus();
  kernels::Backend& backend = pools_.backend();
  ES_RETURN_IF_ERROR(
      Fatal(backend.Copy(on_device_->data(), on_host_->data(), tables_.size() * sizeof(Counts))));
  ES_RETURN_IF_ERROR(Fatal(backend.Wait()));
  const Counts* counts = on_host_->buffer.data<Counts>();
  for (const std::shared_ptr<TablePartition>& table : tables_) {
    AddAsHolder(table->counters().rows_updated, static_cast<int64_t>(counts->rows_updated));
    CountNonFiniteRows(*table, static_cast<int64_t>(counts++->non_finite_rows),
                       table->counters().step + (in_update ? 1 : 0), updates_ > 1);
  }
  tables_.clear();
  updates_ = 0;
  on_device_ = on_host_ = nullptr;
  return absl::OkStatus();
}

}  // namespace embedshard::server
