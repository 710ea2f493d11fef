#include "table/weights_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "kernels/rules/half.h"
#include "table/tensor_choice.h"

namespace embedshard {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

template <typename T>
T Load(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

// What follows `key` in a .npy header without its spaces and quotes, as far as `end`.
std::string ValueOf(const std::string& header, const std::string& key, const char* end) {
  const size_t at = header.find(key);
  if (at == std::string::npos) return "";
  return header.substr(at + key.size(), header.find_first_of(end, at) - at - key.size());
}

const char* WhatItIsInstead(std::string_view bytes) {
  if (bytes.starts_with("PK")) {
    return "it is a zip archive, as .npz and torch.save make; want a safetensors or .npy file, or "
           "read it with Python's table.import_";
  }
  if (bytes.starts_with("PAR1")) return "it is a Parquet file; read it with Python's table.import_";
  if (bytes.starts_with('\x80')) {
    return "it is a pickle; if torch.save has made it, read it with Python's table.import_";
  }
  if (bytes.starts_with("\x1f\x8b")) return "it is compressed; run gunzip on it";
  if (bytes.starts_with("version https://git-lfs")) {
    return "it is a Git LFS pointer; run `git lfs pull` to fetch the file";
  }
  return "it is neither a safetensors nor a .npy file, or is cut short";
}

}  // namespace

absl::Status WeightsFile::ParseNpy(std::string_view bytes) {
  const size_t start = bytes.size() > 6 && bytes[6] == 1 ? 10 : 12;
  const size_t length = bytes.size() < start ? bytes.size()
                        : start == 10        ? Load<uint16_t>(&bytes[8])
                                             : Load<uint32_t>(&bytes[8]);
  if (start + length > bytes.size()) return absl::InvalidArgumentError("it has been cut short");
  std::string header(bytes.substr(start, length));
  std::erase_if(header, [](char c) { return absl::ascii_isspace(c) || c == '\'' || c == '"'; });

  const std::string type = ValueOf(header, "descr:", ",}");
  const std::string kind = type.empty() ? "" : type.substr(1);
  if ((kind != "f2" && kind != "f4" && kind != "f8") || (type[0] != '<' && type[0] != '>')) {
    return absl::InvalidArgumentError(absl::StrCat("its type is '",
                                                   absl::CHexEscape(type.substr(0, 40)),
                                                   "', want float16, float32 or float64"));
  }
  if (kind != "f8") dtype_ = kind == "f4" ? DType::kFloat32 : DType::kFloat16;
  big_endian_ = type[0] == '>';
  by_columns_ = ValueOf(header, "fortran_order:", ",}") == "True";

  std::string shape = ValueOf(header, "shape:(", ")");
  std::erase(shape, 'L');  // As Python 2 wrote its long integers.
  const std::vector<std::string> sizes = absl::StrSplit(shape, ',', absl::SkipEmpty());
  if (sizes.size() != 2 || !absl::SimpleAtoi(sizes[0], &rows_) ||
      !absl::SimpleAtoi(sizes[1], &cols_) || rows_ < 0 || cols_ < 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "its shape is (", absl::CHexEscape(shape.substr(0, 40)), "), want rows and columns"));
  }
  bytes.remove_prefix(start + length);
  data_ = bytes.data();
  const int64_t width = dtype_ ? SizeOf(*dtype_) : 8;
  if (std::ssize(bytes) / width / cols_ < rows_) {
    return absl::InvalidArgumentError("it has been cut short");
  }
  if (std::ssize(bytes) == rows_ * cols_ * width) return absl::OkStatus();
  return absl::InvalidArgumentError("it has bytes after its array; has it been copied as text?");
}

absl::Status WeightsFile::ParseSafetensors(std::string_view bytes, const std::string& tensor,
                                           const std::optional<std::string>& ids_name) {
  ES_ASSIGN_OR_RETURN(const std::vector<safetensors::Entry> entries,
                      safetensors::ParseHeader(bytes, std::ssize(bytes)));
  ES_ASSIGN_OR_RETURN(const safetensors::Entry* matrix, ChooseMatrix(entries, tensor));
  for (const safetensors::Entry& entry : entries) {
    if (entry.name != "removed" || entry.dtype != "I64" || entry.shape.size() != 1 ||
        entry.shape[0] == 0 || !ids_name)
      continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("it is an export of changes that removes %d ids, which an import cannot "
                        "do; import a full export",
                        entry.shape[0]));
  }
  data_ = bytes.data() + matrix->offset;
  dtype_ = safetensors::FloatType(matrix->dtype);
  rows_ = matrix->shape[0];
  cols_ = matrix->shape[1];

  if (!ids_name) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const safetensors::Entry* ids, ids_name->empty()
                                                         ? ChooseIds(entries, *matrix, bytes)
                                                         : IdsNamed(entries, *matrix, *ids_name));
  if (ids != nullptr) ids_ = *ids;
  bytes_ = bytes;
  return absl::OkStatus();
}

absl::StatusOr<WeightsFile> WeightsFile::Parse(std::string_view bytes, const std::string& tensor,
                                               const std::optional<std::string>& ids) {
  WeightsFile file;
  if (bytes.starts_with(kNpyMagic)) {
    if (!tensor.empty() || !ids.value_or("").empty())
      return absl::InvalidArgumentError("a .npy file has no names for tensors");
    ES_RETURN_IF_ERROR(file.ParseNpy(bytes));
  } else if (!safetensors::HeaderBytes(bytes, std::ssize(bytes)).ok()) {
    return absl::InvalidArgumentError(WhatItIsInstead(bytes));
  } else {
    ES_RETURN_IF_ERROR(file.ParseSafetensors(bytes, tensor, ids));
  }
  return file;
}

absl::Status WeightsFile::SetIds(IndexView ids) {
  given_ids_ = ids;
  if (ids.size() == rows_) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("got ", ids.size(), " ids, want one for each of its ", rows_, " rows"));
}

void WeightsFile::ReadIds(int64_t first, std::span<int64_t> to) const {
  if (given_ids_) {
    for (int64_t& id : to) id = (*given_ids_)[first++];
  } else if (ids_) {
    safetensors::ReadIntegers(*ids_, bytes_, first, to);
  } else {
    std::iota(to.begin(), to.end(), first);
  }
}

void WeightsFile::ReadRows(int64_t first, std::span<float> to) const {
  const int64_t width = dtype_ ? SizeOf(*dtype_) : 8;
  if (dtype_ == DType::kFloat32 && !by_columns_ && !big_endian_) {
    std::memcpy(to.data(), data_ + first * cols_ * width, to.size_bytes());
    return;
  }
  for (int64_t i = 0; i < std::ssize(to); ++i) {
    const int64_t index = by_columns_ ? i % cols_ * rows_ + first + i / cols_ : first * cols_ + i;
    alignas(double) std::array<char, sizeof(double)> value{};
    std::copy_n(data_ + index * width, width, value.begin());
    if (big_endian_) std::reverse(value.begin(), value.begin() + width);
    to[i] = !dtype_                     ? static_cast<float>(Load<double>(value.data()))
            : dtype_ == DType::kFloat32 ? Load<float>(value.data())
            : dtype_ == DType::kFloat16 ? kernels::Float16::ToFloat(Load<uint16_t>(value.data()))
                                        : kernels::BFloat16::ToFloat(Load<uint16_t>(value.data()));
  }
}

}  // namespace embedshard
