#include "client/files/import.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/descriptor.h"
#include "base/status_macros.h"
#include "base/whole_file.h"
#include "client/admin/row_access.h"
#include "client/session/connection.h"
#include "kernels/buffer.h"
#include "kernels/check.h"
#include "table/checks.h"
#include "table/row_field.h"
#include "table/safetensors.h"
#include "table/weights_file.h"

namespace embedshard::client {
namespace {

// The values that are in memory at a time.
constexpr int64_t kPieceValues = int64_t{4} << 20;

// A keyed table takes memory only for the rows that it has.
constexpr int64_t kLeastCapacity = 1 << 20;

absl::Status InFile(const std::string& path, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(path, ": ", status.message()));
}

struct MappedWeights {
  kernels::Buffer mapping;
  WeightsFile file;
};

absl::StatusOr<MappedWeights> MapWeights(const std::string& path, const ImportOptions& options) {
  const Descriptor descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!descriptor || fstat(descriptor.get(), &status) != 0) return FileError("read", path);
  const size_t bytes = status.st_size;
  if (!S_ISREG(status.st_mode) || bytes == 0) {
    return absl::InvalidArgumentError(path + " is empty, or is a folder or a pipe; want a file");
  }
  void* const data = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, descriptor.get(), 0);
  if (data == MAP_FAILED) return FileError("read", path);
  kernels::Buffer mapping(data, bytes, [bytes](void* mapped) { munmap(mapped, bytes); });
  absl::StatusOr<WeightsFile> file =
      WeightsFile::Parse({mapping.data<char>(), bytes}, options.tensor,
                         options.ids ? std::nullopt : std::optional(options.ids_tensor));
  ES_RETURN_IF_ERROR(InFile(path, file.status()));
  if (options.ids) ES_RETURN_IF_ERROR(InFile(path, file->SetIds(*options.ids)));
  return MappedWeights{std::move(mapping), *file};
}

absl::Status CheckFits(const WeightsFile& file, const TableDefinition& table) {
  const bool fits = file.has_ids() ? file.rows() <= table.most_rows() : file.rows() == table.rows;
  if (table.keys && !file.has_ids()) {
    return absl::InvalidArgumentError(
        "a keyed table needs the rows' ids: a tensor 'ids' beside them, or --ids or ids=");
  }
  if (!fits || file.cols() != table.dim) {
    return absl::InvalidArgumentError(
        absl::StrFormat("it is %d x %d, want %s%d x %d%s", file.rows(), file.cols(),
                        file.has_ids() ? "at most " : "", table.most_rows(), table.dim,
                        file.cols() != table.dim          ? ""
                        : file.rows() < table.most_rows() ? "; ids= places fewer rows"
                                                          : "; alter the table to make it larger"));
  }
  if (!file.has_ids()) return absl::OkStatus();
  std::vector<int64_t> ids(file.rows());
  file.ReadIds(0, ids);
  absl::Status good = table.keys ? absl::OkStatus() : kernels::CheckIds(ids, table.rows);
  if (good.ok()) good = CheckDistinct(ids);
  return file.ids_name().empty()
             ? good
             : InFile(absl::StrCat("tensor '", absl::CHexEscape(file.ids_name()), "'"), good);
}

// Calls move(first, count) on one piece of `rows` after another. Progress counts from `done`.
template <typename Move>
absl::Status InPieces(const Table& table, int64_t rows, int64_t done, int64_t total,
                      const Progress& progress, Move move) {
  const TableDefinition& definition = table.definition();
  const int64_t row_bytes = definition.dim * SizeOf(definition.dtype);
  const int64_t step = kPieceValues / std::max<int64_t>(definition.dim, 4);
  const Context& context = table.state().connection->context();
  const int64_t restores = context.restores();
  for (int64_t first = 0; first < rows; first += step) {
    if (first > 0) ES_RETURN_IF_ERROR(context.CheckNotInterrupted());
    const int64_t count = std::min(step, rows - first);
    ES_RETURN_IF_ERROR(move(first, count));
    ES_RETURN_IF_ERROR(context.CheckNoRestoreSince(restores));
    if (progress) progress((done + first + count) * row_bytes, total * row_bytes);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Import(const Table& table, const std::string& path, const ImportOptions& options) {
  const Progress& progress = options.progress;
  ES_ASSIGN_OR_RETURN(const MappedWeights mapped, MapWeights(path, options));
  const WeightsFile& file = mapped.file;
  const absl::Status fits =
      table.state().connection->Rechecking([&] { return CheckFits(file, table.definition()); });
  ES_RETURN_IF_ERROR(InTable(table.name(), InFile(path, fits)));
  const TableDefinition& definition = table.definition();

  const int64_t rows = file.rows();
  std::vector<float> values;
  const auto read = [&](int64_t first, int64_t count) {
    values.resize(count * definition.dim);
    file.ReadRows(first, values);
    return ConstMatrixView{values.data(), DType::kFloat32, count, definition.dim};
  };
  ES_RETURN_IF_ERROR(
      InPieces(table, rows, 0, 2 * rows, progress, [&](int64_t first, int64_t count) {
        const absl::Status good =
            CheckValues(RowField::kWeights, read(first, count), definition.dtype);
        return InFile(first == 0 ? path : absl::StrCat(path, ", counting from row ", first), good);
      }));
  // An indexed table needs room only for one piece, which its write makes.
  std::vector<int64_t> ids(definition.keys ? rows : 0);
  file.ReadIds(0, ids);
  ES_RETURN_IF_ERROR(MakeRoom(table.state(), ids));
  return InPieces(table, rows, rows, 2 * rows, progress, [&](int64_t first, int64_t count) {
    ids.resize(count);
    file.ReadIds(first, ids);
    return Write(table.state(), ids, {read(first, count)});
  });
}

absl::StatusOr<TableDefinition> DefinitionForFile(const std::string& path,
                                                  const ImportOptions& options) {
  ES_ASSIGN_OR_RETURN(const MappedWeights mapped, MapWeights(path, options));
  TableDefinition definition{.dim = mapped.file.cols(), .dtype = mapped.file.dtype()};
  if (mapped.file.has_ids()) {
    definition.keys = {.capacity = std::max(2 * mapped.file.rows(), kLeastCapacity)};
  } else {
    definition.rows = mapped.file.rows();
  }
  return definition;
}

}  // namespace embedshard::client
