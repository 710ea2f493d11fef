// A file for `embedshard import`.
#include "table/safetensors.h"
#include "table/weights_file.h"
#include "tests/fuzz/targets.h"

namespace embedshard::fuzz {
namespace {

bool Run(std::string_view input) {
  const absl::StatusOr<WeightsFile> file = WeightsFile::Parse(input, "");
  if (!file.ok()) return false;
  if (file->cols() == 0 || file->rows() == 0) return true;
  Require(file->rows() <= std::ssize(input) / file->cols(), "the matrix lies within its file");
  std::vector<int64_t> ids(file->rows());
  std::vector<float> values(file->rows() * file->cols());
  file->ReadIds(0, ids);
  file->ReadRows(0, values);
  return true;
}

std::vector<std::string> Seeds() {
  std::vector<safetensors::Entry> entries = {{"ids", "I64", {2}}, {"weight", "F16", {2, 2}}};
  const std::string header = "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }\n";
  return {safetensors::MakeHeader(entries) + std::string(24, '1'),
          std::string("\x93NUMPY\1") + '\0' + static_cast<char>(header.size()) + '\0' + header +
              std::string(24, '1')};
}

}  // namespace

Target WeightsTarget() { return {Run, Seeds}; }

}  // namespace embedshard::fuzz
