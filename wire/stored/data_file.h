// The tensors in one of a checkpoint's files.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/manifest.pb.h"
#include "table/row_field.h"
#include "table/safetensors.h"

namespace embedshard {

inline constexpr int64_t kHeaderRoom =
    1024;  // Enough for the header of a file that a shard writes.

// The tensors that a file of `rows` ids has, in the order in which they are written.
std::vector<safetensors::Entry> TensorsOf(const TableDefinition& table, v1::SavedFile::Kind kind,
                                          int64_t rows);

// Views of a file that lies in memory.
struct DataFile {
  // `tensors` are those of TensorsOf, with their offsets.
  DataFile(const TableDefinition& table, std::span<const safetensors::Entry> tensors, char* file);
  // INVALID_ARGUMENT unless the file has exactly the tensors that it should, each aligned.
  static absl::StatusOr<DataFile> Parse(const TableDefinition& table, const v1::SavedFile& listed,
                                        std::span<char> file);

  std::span<int64_t> ids;
  std::vector<FieldValues> fields;  // Of ROWS.
  uint32_t* stamps = nullptr;       // Of the other kinds.
  uint32_t* uses = nullptr;
};

}  // namespace embedshard
