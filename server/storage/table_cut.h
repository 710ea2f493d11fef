// Keeps a table's rows readable as they were at one moment. A row is claimed once: by the reader,
// or by whoever is about to change it and sets it aside. The caller holds the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/storage/listing.h"
#include "server/storage/row_lists.h"
#include "server/storage/rows_aside.h"
#include "server/storage/table_partition.h"
#include "wire/work.h"

namespace embedshard::server {

struct TableCut {
  size_t number = 0;  // Among the snapshot's tables.
  Roster rows;        // Those that it needs, as of the cut.
  uint32_t* claimed = nullptr;
  RowsAside* aside = nullptr;
};

// Ids, and then each field of their rows in the order of FieldsOf.
struct RowBlock {
  RowBlock(const TableDefinition& definition, int64_t rows, std::byte* memory);
  // How many rows fit in so many bytes.
  static int64_t RowsIn(const TableDefinition& definition, int64_t bytes);

  int64_t* ids;
  std::vector<MatrixView> fields;
  int64_t bytes = 0;
};

// The rows that a claim has won, and their ids, on the device.
struct Claimed {
  int64_t* rows = nullptr;
  int64_t* ids = nullptr;
  int64_t count = 0;
};

// Each table has a cut. Waits for the device.
absl::StatusOr<std::vector<Claimed>> Claim(std::span<const RowLists> tables, wire::Work& work);

struct Gathering {
  TablePartition* table;
  IndexView rows;                  // Not empty.
  std::vector<MatrixView> fields;  // As in RowBlock.
};

// Enqueues the copies of whole rows, wherever they lie. It brings none into a cache.
absl::Status GatherRows(std::span<const Gathering> gatherings, wire::Work& work);

// For rows that are about to change, of tables that have cuts. Waits while the budget is spent.
// Only the device can fail it: any other failure is the snapshot's.
absl::Status SetAside(std::span<const RowLists> tables, wire::Work& work);

}  // namespace embedshard::server
