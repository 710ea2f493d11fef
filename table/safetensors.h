// The header of a safetensors file: its length as 8 little-endian bytes, then JSON that says where
// each tensor lies in the bytes that follow.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/views.h"

namespace embedshard::safetensors {

struct Entry {
  std::string name;
  std::string dtype;  // Such as "F32" or "I64".
  std::vector<int64_t> shape;
  int64_t offset = 0;  // From the start of the file.
  int64_t bytes = 0;
};

// In bytes. 0 for a type that this project does not read.
int64_t WidthOf(std::string_view type);
bool IsInteger(std::string_view type);
// Fills `to` from a tensor of integers, from element `first` on. A U64 keeps its bits.
void ReadIntegers(const Entry& entry, std::string_view file, int64_t first, std::span<int64_t> to);

const char* TypeName(DType dtype);
std::optional<DType> FloatType(std::string_view name);

// Lays the tensors out in their order, which must be widest type first, and sets their offsets and
// sizes. Returns the bytes that come before the first, a multiple of 128.
std::string MakeHeader(std::vector<Entry>& entries,
                       const std::map<std::string, std::string>& metadata = {});

// How many bytes the header has in all, given at least the file's first 8. Failures are
// INVALID_ARGUMENT, and the caller adds the file's name.
absl::StatusOr<int64_t> HeaderBytes(std::string_view start, int64_t file_bytes);

// Every tensor lies by itself within the file and, if its type is one that this project reads, has
// the size that its shape says. `start` holds at least the header.
absl::StatusOr<std::vector<Entry>> ParseHeader(std::string_view start, int64_t file_bytes);

}  // namespace embedshard::safetensors
