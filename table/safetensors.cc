#include "table/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace embedshard::safetensors {
namespace {

using nlohmann::json;

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kLongestHeader = 100'000'000;  // The format's own limit.
constexpr size_t kAlignment = 128;

std::optional<std::vector<int64_t>> Counts(const json& object, const char* key) {
  const auto list = object.find(key);
  if (list == object.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const json& item : *list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > INT64_MAX) return std::nullopt;
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

std::optional<int64_t> BytesOf(const Entry& entry) {
  int64_t bytes = WidthOf(entry.dtype);
  for (const int64_t size : entry.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return std::nullopt;
  }
  return bytes;
}

absl::StatusOr<Entry> ParseEntry(const std::string& name, const json& object, int64_t data_start,
                                 int64_t file_bytes) {
  const auto fault = [&](const char* problem) {
    return absl::InvalidArgumentError(
        absl::StrFormat("tensor '%s' %s", absl::CHexEscape(name.substr(0, 100)), problem));
  };
  const auto shape = Counts(object, "shape");
  const auto range = Counts(object, "data_offsets");
  const auto dtype = object.find("dtype");
  if (!shape || !range || range->size() != 2 || dtype == object.end() || !dtype->is_string()) {
    return fault("lacks a dtype, a shape or data_offsets");
  }
  if ((*range)[0] > (*range)[1] || (*range)[1] > file_bytes - data_start) {
    return fault("lies past the end of the file; has that been cut short?");
  }
  Entry entry{name, dtype->get<std::string>(), *shape, data_start + (*range)[0],
              (*range)[1] - (*range)[0]};
  if (WidthOf(entry.dtype) != 0 && BytesOf(entry) != entry.bytes) {
    return fault("has a size that does not fit its shape");
  }
  return entry;
}

}  // namespace

int64_t WidthOf(std::string_view type) {
  if (type == "I64" || type == "U64" || type == "F64") return 8;
  if (type == "I32" || type == "U32" || type == "F32") return 4;
  if (type == "I16" || type == "U16" || type == "F16" || type == "BF16") return 2;
  return type == "I8" || type == "U8" ? 1 : 0;
}

bool IsInteger(std::string_view type) {
  return WidthOf(type) != 0 && (type[0] == 'I' || type[0] == 'U');
}

void ReadIntegers(const Entry& entry, std::string_view file, int64_t first, std::span<int64_t> to) {
  const int64_t width = WidthOf(entry.dtype);
  const int64_t sign_bits = entry.dtype[0] == 'I' ? 64 - 8 * width : 0;
  for (const char* from = file.data() + entry.offset + first * width; int64_t& value : to) {
    value = 0;
    std::memcpy(&value, from, width);
    value = value << sign_bits >> sign_bits;
    from += width;
  }
}

const char* TypeName(DType dtype) {
  if (dtype == DType::kFloat32) return "F32";
  return dtype == DType::kFloat16 ? "F16" : "BF16";
}

std::optional<DType> FloatType(std::string_view name) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    if (name == TypeName(dtype)) return dtype;
  }
  return std::nullopt;
}

std::string MakeHeader(std::vector<Entry>& entries,
                       const std::map<std::string, std::string>& metadata) {
  json object = json::object();
  if (!metadata.empty()) object["__metadata__"] = metadata;
  int64_t end = 0;
  for (Entry& entry : entries) {
    entry.offset = end;
    entry.bytes = BytesOf(entry).value_or(0);
    end += entry.bytes;
    object[entry.name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {entry.offset, end}}};
  }
  std::string header = std::string(kLengthBytes, '\0') + object.dump();
  header.resize((header.size() + kAlignment - 1) / kAlignment * kAlignment, ' ');
  const int64_t length = std::ssize(header) - kLengthBytes;
  std::memcpy(header.data(), &length, kLengthBytes);
  for (Entry& entry : entries) entry.offset += std::ssize(header);
  return header;
}

absl::StatusOr<int64_t> HeaderBytes(std::string_view start, int64_t file_bytes) {
  int64_t length = -1;
  if (std::ssize(start) >= kLengthBytes) std::memcpy(&length, start.data(), kLengthBytes);
  if (length < 2 || length > kLongestHeader || length > file_bytes - kLengthBytes) {
    return absl::InvalidArgumentError("it does not begin as a safetensors file does");
  }
  return kLengthBytes + length;
}

absl::StatusOr<std::vector<Entry>> ParseHeader(std::string_view start, int64_t file_bytes) {
  ES_ASSIGN_OR_RETURN(const int64_t data_start, HeaderBytes(start, file_bytes));
  const json object = json::parse(start.substr(kLengthBytes, data_start - kLengthBytes), nullptr,
                                  /*allow_exceptions=*/false);
  if (!object.is_object()) return absl::InvalidArgumentError("its header is not a JSON object");
  std::vector<Entry> entries;
  int64_t end = data_start;
  for (const auto& [name, value] : object.items()) {
    if (name == "__metadata__") continue;
    ES_ASSIGN_OR_RETURN(entries.emplace_back(), ParseEntry(name, value, data_start, file_bytes));
    end = std::max(end, entries.back().offset + entries.back().bytes);
  }
  std::vector<std::pair<int64_t, int64_t>> ranges;
  for (const Entry& entry : entries) {
    if (entry.bytes > 0) ranges.emplace_back(entry.offset, entry.offset + entry.bytes);
  }
  std::ranges::sort(ranges);
  const auto overlap = [](const auto& first, const auto& next) {
    return next.first < first.second;
  };
  if (std::ranges::adjacent_find(ranges, overlap) != ranges.end()) {
    return absl::InvalidArgumentError("two of its tensors overlap");
  }
  if (end == file_bytes) return entries;
  return absl::InvalidArgumentError("it has bytes after its tensors; has it been copied as text?");
}

}  // namespace embedshard::safetensors
