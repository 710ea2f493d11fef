#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/whole_file.h"
#include "embedshard/client/table.h"
#include "kernels/buffer.h"
#include "table/safetensors.h"

namespace embedshard::client {

// A full export that is being made, from rows in any order. The file holds them, so it takes little
// memory. docs/serving.md describes it. It leaves nothing behind unless it is committed.
class ExportFile {
 public:
  ExportFile(const std::string& path, ExportType type) : path_(path), type_(type) {}

  // Call these in order. Begin starts afresh. `keys` is how many ids a keyed table has.
  absl::Status Begin(const TableDefinition& table, std::optional<int64_t> step, int64_t keys);
  absl::Status AddIds(std::span<const int64_t> ids);
  absl::Status SortIds();
  // A later row of an id replaces an earlier one. Those that a keyed table lacks are left out.
  absl::Status AddRows(std::span<const int64_t> ids, const ConstMatrixView& weights);
  absl::Status CheckComplete() const;

  // Then one of these. The second writes what differs from `base` in place of the whole.
  absl::StatusOr<Exported> Commit();
  absl::StatusOr<Exported> CommitChanges(const ExportFile& base,
                                         const std::function<bool()>& interrupted) const;

  const TableDefinition& table() const { return table_; }
  ExportType type() const { return type_; }  // After Begin, it is not kAsStored.
  int64_t rows() const { return rows_; }
  int64_t rows_added() const { return rows_added_; }

 private:
  class Cursor;

  std::map<std::string, std::string> Metadata() const;
  safetensors::Entry WeightsEntry(int64_t rows) const;
  int64_t row_bytes() const;
  absl::Status Convert(const ConstMatrixView& weights, int64_t row, int64_t id, char* to) const;

  const std::string path_;
  ExportType type_;
  TableDefinition table_;
  std::optional<int64_t> step_;
  std::optional<WholeFile> file_;
  int64_t rows_ = 0;
  int64_t ids_added_ = 0;
  int64_t rows_added_ = 0;
  int64_t ids_offset_ = 0;
  int64_t weights_offset_ = 0;
  kernels::Buffer mapping_;
  std::span<int64_t> ids_;  // In that. Empty unless the table is keyed.
};

}  // namespace embedshard::client
