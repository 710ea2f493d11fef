#include "wire/stored/data_file.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace embedshard {

std::vector<safetensors::Entry> TensorsOf(const TableDefinition& table, v1::SavedFile::Kind kind,
                                          int64_t rows) {
  std::vector<safetensors::Entry> tensors = {{"ids", "I64", {rows}}};
  if (kind != v1::SavedFile::ROWS) {
    tensors.push_back({"last_step", "U32", {rows}});
    tensors.push_back({"updates", "U32", {rows}});
    return tensors;
  }
  const std::vector<RowField> fields = FieldsOf(table);
  for (const RowField field : std::views::reverse(fields)) {  // Weights may be the narrowest.
    const FieldShape shape = *ShapeOf(field, table);
    tensors.push_back({NameOf(field), safetensors::TypeName(shape.dtype), {rows, shape.width}});
  }
  return tensors;
}

DataFile::DataFile(const TableDefinition& table, std::span<const safetensors::Entry> tensors,
                   char* file)
    : ids(reinterpret_cast<int64_t*>(file + tensors[0].offset), tensors[0].shape[0]) {
  if (tensors[1].shape.size() == 1) {
    stamps = reinterpret_cast<uint32_t*>(file + tensors[1].offset);
    uses = reinterpret_cast<uint32_t*>(file + tensors[2].offset);
    return;
  }
  auto tensor = tensors.rbegin();
  for (const RowField field : FieldsOf(table)) {
    const FieldShape shape = *ShapeOf(field, table);
    fields.push_back(
        {field, {file + (tensor++)->offset, shape.dtype, std::ssize(ids), shape.width}});
  }
}

absl::StatusOr<DataFile> DataFile::Parse(const TableDefinition& table, const v1::SavedFile& listed,
                                         std::span<char> file) {
  ES_ASSIGN_OR_RETURN(const std::vector<safetensors::Entry> found,
                      safetensors::ParseHeader({file.data(), file.size()}, std::ssize(file)));
  std::vector<safetensors::Entry> tensors = TensorsOf(table, listed.kind(), listed.rows());
  for (safetensors::Entry& wanted : tensors) {
    const auto entry = std::ranges::find(found, wanted.name, &safetensors::Entry::name);
    const int64_t width = wanted.dtype == "I64" ? 8 : wanted.dtype.ends_with("32") ? 4 : 2;
    if (entry == found.end() || entry->dtype != wanted.dtype || entry->shape != wanted.shape ||
        entry->offset % width != 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("its tensor '", wanted.name, "' is not as the manifest says"));
    }
    wanted.offset = entry->offset;
  }
  return DataFile(table, tensors, file.data());
}

}  // namespace embedshard
