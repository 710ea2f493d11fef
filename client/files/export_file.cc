#include "client/files/export_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/carriers/interruption.h"
#include "kernels/batch.h"
#include "kernels/rules/half.h"
#include "kernels/rules/update_rule.h"
#include "table/checks.h"
#include "table/row_field.h"

namespace embedshard::client {
namespace {

constexpr int64_t kPieceBytes = int64_t{4} << 20;

// Of all but kInt8.
DType FloatTypeOf(ExportType type) {
  if (type == ExportType::kFloat16) return DType::kFloat16;
  return type == ExportType::kBFloat16 ? DType::kBFloat16 : DType::kFloat32;
}

// The 256 levels run from the row's least value to its greatest. False if that range overflows.
bool Quantize(std::span<const float> row, char* to) {
  constexpr float kLeastRange = 1e-8F;  // As in PyTorch, so that both give the same bytes.
  const auto [least, greatest] = std::ranges::minmax(row);
  const float range = greatest - least;
  if (!std::isfinite(range)) return false;
  const float levels_per_unit = 255 / (range + kLeastRange);
  for (const float value : row)
    *to++ = static_cast<char>(std::lrint((value - least) * levels_per_unit));
  const std::array<float, 2> scale_and_offset = {range / 255, least};
  std::memcpy(to, scale_and_offset.data(), sizeof(scale_and_offset));
  return true;
}

// Writes a run of a file in large pieces.
class Appender {
 public:
  Appender(WholeFile& file, int64_t offset) : file_(file), offset_(offset) {}

  int64_t end() const { return offset_ + std::ssize(bytes_); }

  absl::Status Add(const void* data, int64_t bytes) {
    bytes_.append(static_cast<const char*>(data), bytes);
    return std::ssize(bytes_) < kPieceBytes ? absl::OkStatus() : MoveTo(end());
  }

  // Writes what it has, and goes on from there.
  absl::Status MoveTo(int64_t offset) {
    ES_RETURN_IF_ERROR(file_.WriteAt(offset_, bytes_.data(), bytes_.size()));
    bytes_.clear();
    offset_ = offset;
    return absl::OkStatus();
  }

 private:
  WholeFile& file_;
  int64_t offset_;
  std::string bytes_;
};

}  // namespace

// Reads the rows of a complete file in the order of their ids.
class ExportFile::Cursor {
 public:
  explicit Cursor(const ExportFile& of) : of_(of) {}

  bool done() const { return next_ == of_.rows_; }
  int64_t id() const { return of_.table_.keys ? of_.ids_[next_] : next_; }
  void Advance() { ++next_; }

  absl::StatusOr<std::string_view> Row() {
    const int64_t bytes = of_.row_bytes();
    if ((next_ - first_) * bytes >= std::ssize(piece_)) {
      first_ = next_;
      piece_.resize(std::min(kPieceBytes / bytes, of_.rows_ - first_) * bytes);
      ES_RETURN_IF_ERROR(
          of_.file_->ReadAt(of_.weights_offset_ + first_ * bytes, piece_.data(), piece_.size()));
    }
    return std::string_view(piece_).substr((next_ - first_) * bytes, bytes);
  }

 private:
  const ExportFile& of_;
  int64_t next_ = 0;
  int64_t first_ = 0;  // Of the piece.
  std::string piece_;
};

int64_t ExportFile::row_bytes() const {
  return type_ == ExportType::kInt8 ? table_.dim + 8 : table_.dim * SizeOf(FloatTypeOf(type_));
}

safetensors::Entry ExportFile::WeightsEntry(int64_t rows) const {
  if (type_ == ExportType::kInt8) return {"weight", "U8", {rows, row_bytes()}};
  return {"weight", safetensors::TypeName(FloatTypeOf(type_)), {rows, table_.dim}};
}

std::map<std::string, std::string> ExportFile::Metadata() const {
  // Hugging Face's loaders want a format wherever there is metadata.
  std::map<std::string, std::string> metadata = {
      {"format", "pt"}, {"table", table_.name}, {"rows", absl::StrCat(rows_)}};
  if (step_) metadata["step"] = absl::StrCat(*step_);
  return metadata;
}

absl::Status ExportFile::Begin(const TableDefinition& table, std::optional<int64_t> step,
                               int64_t keys) {
  table_ = table;
  step_ = step;
  rows_ = table.keys ? keys : table.rows;
  ids_added_ = rows_added_ = 0;
  ids_ = {};
  mapping_ = {};
  if (type_ == ExportType::kAsStored) {
    type_ = table.dtype == DType::kFloat32   ? ExportType::kFloat32
            : table.dtype == DType::kFloat16 ? ExportType::kFloat16
                                             : ExportType::kBFloat16;
  }
  std::vector<safetensors::Entry> tensors;
  if (table.keys) tensors.push_back({"ids", "I64", {rows_}});
  tensors.push_back(WeightsEntry(rows_));
  const std::string header = safetensors::MakeHeader(tensors, Metadata());
  ids_offset_ = tensors.front().offset;
  weights_offset_ = tensors.back().offset;
  ES_RETURN_IF_ERROR(file_.emplace(path_).Open());
  return file_->WriteAt(0, header.data(), header.size());
}

absl::Status ExportFile::AddIds(std::span<const int64_t> ids) {
  const int64_t first = std::exchange(ids_added_, ids_added_ + std::ssize(ids));
  return file_->WriteAt(ids_offset_ + 8 * first, ids.data(), ids.size_bytes());
}

absl::Status ExportFile::SortIds() {
  if (!table_.keys) return absl::OkStatus();
  if (ids_added_ != rows_)
    return InTable(table_.name, absl::DataLossError("its ids are not as many as it says"));
  const size_t bytes = weights_offset_;
  void* const data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_->descriptor(), 0);
  if (data == MAP_FAILED) return FileError("write", path_);
  mapping_ = kernels::Buffer(data, bytes, [bytes](void* mapped) { munmap(mapped, bytes); });
  ids_ = {reinterpret_cast<int64_t*>(mapping_.data() + ids_offset_), static_cast<size_t>(rows_)};
  std::ranges::sort(ids_);
  if (std::ranges::adjacent_find(ids_) != ids_.end())
    return InTable(table_.name, absl::DataLossError("it has an id twice"));
  // A write through the descriptor may share a page with the last of them.
  return msync(data, bytes, MS_SYNC) == 0 ? absl::OkStatus() : FileError("write", path_);
}

absl::Status ExportFile::Convert(const ConstMatrixView& weights, int64_t row, int64_t id,
                                 char* to) const {
  std::array<float, kMaxDim> room;
  const std::span<float> values(room.data(), table_.dim);
  for (int64_t c = 0; c < table_.dim; ++c)
    values[c] = kernels::LoadElement(weights.Row(row), weights.dtype, c);
  const DType dtype = FloatTypeOf(type_);
  const auto fits = [largest = kernels::LargestValue(dtype)](float value) {
    return std::abs(value) <= largest;
  };
  if (!std::ranges::all_of(values, fits) || (type_ == ExportType::kInt8 && !Quantize(values, to))) {
    return InTable(table_.name,
                   absl::InvalidArgumentError(absl::StrFormat(
                       "the row of id %d has values that %s cannot hold; export it in another type",
                       id, type_ == ExportType::kInt8 ? "int8" : NameOf(dtype))));
  }
  for (int64_t c = 0; type_ != ExportType::kInt8 && c < table_.dim; ++c)
    kernels::StoreElement(to, dtype, c, values[c]);
  return absl::OkStatus();
}

absl::Status ExportFile::AddRows(std::span<const int64_t> ids, const ConstMatrixView& weights) {
  const bool as_it_is = type_ != ExportType::kInt8 && FloatTypeOf(type_) == weights.dtype;
  std::vector<char> converted(row_bytes());
  Appender out(*file_, weights_offset_);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    int64_t place = ids[i];
    if (table_.keys) {
      place = std::ranges::lower_bound(ids_, ids[i]) - ids_.begin();
      if (place == rows_ || ids_[place] != ids[i]) continue;
    } else if (place < 0 || place >= rows_) {
      return InTable(table_.name, absl::DataLossError(absl::StrCat("it has a row of id ", place)));
    }
    if (!as_it_is) ES_RETURN_IF_ERROR(Convert(weights, i, ids[i], converted.data()));
    const int64_t offset = weights_offset_ + place * row_bytes();
    if (offset != out.end()) ES_RETURN_IF_ERROR(out.MoveTo(offset));
    ES_RETURN_IF_ERROR(out.Add(as_it_is ? weights.Row(i) : converted.data(), row_bytes()));
    ++rows_added_;
  }
  return out.MoveTo(0);
}

absl::Status ExportFile::CheckComplete() const {
  return rows_added_ >= rows_
             ? absl::OkStatus()
             : InTable(table_.name, absl::DataLossError("some of its rows are missing"));
}

absl::StatusOr<Exported> ExportFile::Commit() {
  ES_RETURN_IF_ERROR(file_->Commit());
  return Exported{step_, rows_};
}

absl::StatusOr<Exported> ExportFile::CommitChanges(const ExportFile& base,
                                                   const std::function<bool()>& interrupted) const {
  // Calls `changed` with an id and its row, and `removed` with an id, in the order of the ids.
  const auto compare = [&](auto changed, auto removed) -> absl::Status {
    constexpr int64_t kRowsBetweenQuestions = 1 << 16;
    Cursor old(base);
    Cursor now(*this);
    for (int64_t count = 1; !old.done() || !now.done(); ++count) {
      if (count % kRowsBetweenQuestions == 0 && interrupted && interrupted()) return Interrupted();
      if (now.done() || (!old.done() && old.id() < now.id())) {
        ES_RETURN_IF_ERROR(removed(old.id()));
        old.Advance();
        continue;
      }
      std::string_view before;
      if (!old.done() && old.id() == now.id()) {
        ES_ASSIGN_OR_RETURN(before, old.Row());
        old.Advance();
      }
      ES_ASSIGN_OR_RETURN(const std::string_view row, now.Row());
      if (row != before) ES_RETURN_IF_ERROR(changed(now.id(), row));
      now.Advance();
    }
    return absl::OkStatus();
  };

  Exported counts{step_};
  const auto counting = [](int64_t& count) {
    return [&count](auto... /*unused*/) {
      ++count;
      return absl::OkStatus();
    };
  };
  ES_RETURN_IF_ERROR(compare(counting(counts.rows), counting(counts.removed)));

  std::vector<safetensors::Entry> tensors = {{"ids", "I64", {counts.rows}},
                                             {"removed", "I64", {counts.removed}},
                                             WeightsEntry(counts.rows)};
  std::map<std::string, std::string> metadata = Metadata();
  metadata["since_step"] = absl::StrCat(base.step_.value_or(0));
  const std::string header = safetensors::MakeHeader(tensors, metadata);
  WholeFile file(path_);
  ES_RETURN_IF_ERROR(file.Open());
  ES_RETURN_IF_ERROR(file.WriteAt(0, header.data(), header.size()));
  Appender ids(file, tensors[0].offset);
  Appender gone(file, tensors[1].offset);
  Appender weights(file, tensors[2].offset);
  ES_RETURN_IF_ERROR(compare(
      [&](int64_t id, std::string_view row) {
        ES_RETURN_IF_ERROR(ids.Add(&id, sizeof(id)));
        return weights.Add(row.data(), std::ssize(row));
      },
      [&](int64_t id) { return gone.Add(&id, sizeof(id)); }));
  for (Appender* tensor : {&ids, &gone, &weights}) ES_RETURN_IF_ERROR(tensor->MoveTo(0));
  ES_RETURN_IF_ERROR(file.Commit());
  return counts;
}

}  // namespace embedshard::client
