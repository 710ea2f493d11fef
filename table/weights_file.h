// Finds a matrix of weights, and any ids beside it, in the bytes of a safetensors or .npy file.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/views.h"
#include "table/safetensors.h"

namespace embedshard {

// The bytes must outlive it, and need not be aligned.
class WeightsFile {
 public:
  // `tensor` names the matrix. Empty takes "weight", "weights", or else the only one. `ids`
  // names those: empty looks for them, and nothing does not. Failures are INVALID_ARGUMENT, and the
  // caller adds the file's name.
  static absl::StatusOr<WeightsFile> Parse(std::string_view bytes, const std::string& tensor,
                                           const std::optional<std::string>& ids = "");

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  DType dtype() const { return dtype_.value_or(DType::kFloat32); }
  bool has_ids() const { return ids_ || given_ids_; }
  std::string ids_name() const { return ids_ ? ids_->name : ""; }

  // In place of the file's own. They must outlive it.
  absl::Status SetIds(IndexView ids);

  // Each fills `to`, from row `first` on. A file without ids counts its rows.
  void ReadIds(int64_t first, std::span<int64_t> to) const;
  void ReadRows(int64_t first, std::span<float> to) const;

 private:
  absl::Status ParseNpy(std::string_view bytes);
  absl::Status ParseSafetensors(std::string_view bytes, const std::string& tensor,
                                const std::optional<std::string>& ids_name);

  const char* data_ = nullptr;
  std::optional<DType> dtype_;  // Unset for float64.
  int64_t rows_ = 0;
  int64_t cols_ = 0;
  bool by_columns_ = false;
  bool big_endian_ = false;
  std::string_view bytes_;
  std::optional<safetensors::Entry> ids_;
  std::optional<IndexView> given_ids_;
};

}  // namespace embedshard
