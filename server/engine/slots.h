#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/engine/batch.h"
#include "server/storage/growth.h"
#include "server/storage/row_lists.h"
#include "wire/work.h"

namespace embedshard::server {

// Where one call's ids lie on the device, so that the same kernels serve every kind of table. An id
// that a keyed table lacks is lent a free row with its initial values, and a row that a cache lacks
// is brought in. Neither is a change that a client can see, until Settle.
class Slots {
 public:
  enum class Purpose : uint8_t { kLookup, kRead, kStage, kUpdate, kWrite };

  Slots(Batch& batch, Purpose purpose, wire::Work& work);

  // Call these in order. Each may wait for the device.

  // Finds the keyed tables' rows.
  absl::Status FindRows();
  // For an update or a write, if the caller wants: RESOURCE_EXHAUSTED unless the tables that refuse
  // have room. The result keeps that room from other updates for as long as it is held.
  absl::StatusOr<std::shared_ptr<void>> Reserve();
  absl::Status FillSlots();

  // For a lookup or a staged update, in a fleet: grows the tables for the update to come, and adds
  // to `promises`. False if a lookup would set aside too much. No slot may be used afterwards.
  absl::StatusOr<bool> PromiseRoom(std::vector<std::shared_ptr<Promise>>& promises);
  // Follows FindRows, and ends the call: grows the only table so that its ids can be written after
  // `earlier` other new ids. Returns how many of them are new.
  absl::StatusOr<int64_t> MakeRoomToWrite(int64_t earlier);

  // The batch with slots for ids.
  absl::StatusOr<Batch::Views> ForLookup();
  // The batch as it is sorted, with maps to the slots.
  Batch::Views ForApply() const;

  // Once rows have changed: keeps the lent rows of the ids that are admitted, and counts the use as
  // part of the table's next step if it is an update. Every failure is INTERNAL.
  absl::Status Settle(bool admit);

  // For a restore: gives distinct ids of the only table their places in a directory.
  static absl::Status Restore(TablePartition& table, bool candidates, IndexView ids,
                              const uint32_t* stamps, const uint32_t* uses, wire::Work& work);
  // Takes out those of some distinct ids that it has.
  static absl::Status Forget(TablePartition& table, bool candidates, IndexView ids,
                             wire::Work& work);

  // Distinct ids in one directory.
  struct Search {
    Directory* directory = nullptr;  // Null if the table has none.
    IndexView ids;
    const int32_t* id_count = nullptr;  // Set while only the device knows how many there are.
    Batch::Found* found = nullptr;      // Optional.
    int32_t* slots = nullptr;
    kernels::MissingIds missing;
    int32_t missing_count = 0;
    int64_t kept_free = 0;  // Slots that inserting the missing ids must leave.
  };
  struct TableSearch {
    TablePartition* table;
    Search* search;
  };

 private:
  struct Mapped {
    // The row of each distinct id, and its slot.
    IndexView rows() const;
    const int32_t* slots() const { return cache.directory != nullptr ? cache.slots : keys.slots; }
    kernels::Admission admission(bool of_update) const;

    const Batch::Member* member;
    Search keys;
    Search candidates;
    Search cache;
    int32_t* fresh_slots = nullptr;  // Of the ids that `keys` lacks.
  };

  bool changes() const { return purpose_ == Purpose::kUpdate || purpose_ == Purpose::kWrite; }
  bool of_update() const { return purpose_ == Purpose::kUpdate || purpose_ == Purpose::kStage; }
  // An update that is being applied may be on other shards already, so its growth is urgent.
  Growth NewGrowth(bool urgent) const;
  // The searches that no earlier one has answered.
  std::vector<TableSearch> Unanswered(Search Mapped::* search);
  // Finds ids, and lends slots to those that are missing.
  absl::Status Lend(Search Mapped::* search, bool urgent);
  // The same for the keyed tables' ids, which it numbers first.
  absl::Status LendKeys(bool urgent);
  // The rows that the call overwrites, in those of its tables that are wanted.
  std::vector<RowLists> ChangedRows(absl::FunctionRef<bool(const TablePartition&)> wanted) const;
  absl::Status FillCaches();
  absl::Status InitializeFresh();
  absl::Status Admit();

  Batch& batch_;
  const Purpose purpose_;
  wire::Work& work_;
  std::vector<Mapped> mapped_;
  // For each of those: the ids that are not admitted, and the candidates that are.
  wire::Work::Counters admissions_;
};

}  // namespace embedshard::server
