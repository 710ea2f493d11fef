#include "client/admin/table_files.h"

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

absl::Status InFile(const std::string& path, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(path, ": ", status.message()));
}

struct MappedWeights {
  kernels::Buffer mapping;
  WeightsFile file;
};

absl::StatusOr<MappedWeights> MapWeights(const std::string& path, const std::string& tensor) {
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
  const absl::StatusOr<WeightsFile> file =
      WeightsFile::Parse({mapping.data<char>(), bytes}, tensor);
  ES_RETURN_IF_ERROR(InFile(path, file.status()));
  return MappedWeights{std::move(mapping), *file};
}

absl::Status CheckFits(const WeightsFile& file, const TableDefinition& table) {
  const bool fits = file.has_ids() ? file.rows() <= table.most_rows() : file.rows() == table.rows;
  if (table.keys && !file.has_ids()) {
    return absl::InvalidArgumentError("a keyed table needs a safetensors file with 'ids'");
  }
  if (!fits || file.cols() != table.dim) {
    return absl::InvalidArgumentError(absl::StrFormat("it is %d x %d, want %s%d x %d", file.rows(),
                                                      file.cols(), file.has_ids() ? "at most " : "",
                                                      table.most_rows(), table.dim));
  }
  if (!file.has_ids()) return absl::OkStatus();
  std::vector<int64_t> ids(file.rows());
  file.ReadIds(0, ids);
  absl::Status good = table.keys ? absl::OkStatus() : kernels::CheckIds(ids, table.rows);
  if (good.ok()) good = CheckDistinct(ids);
  return InFile(absl::StrCat("tensor '", absl::CHexEscape(file.ids_name()), "'"), good);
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

absl::Status Export(const Table& table, const std::string& path, const Progress& progress) {
  const TableDefinition& definition = table.definition();
  WholeFile file(path);
  ES_RETURN_IF_ERROR(file.Open());

  std::vector<int64_t> ids;
  std::vector<safetensors::Entry> tensors;
  if (definition.keys) {
    ES_ASSIGN_OR_RETURN(ids, ListIds(table.state()));
    tensors.push_back({"ids", "I64", {std::ssize(ids)}});
  }
  const int64_t rows = definition.keys ? std::ssize(ids) : definition.rows;
  tensors.push_back({"weight", safetensors::TypeName(definition.dtype), {rows, definition.dim}});
  const std::string header = safetensors::MakeHeader(tensors);
  ES_RETURN_IF_ERROR(file.Append(header.data(), header.size()));
  ES_RETURN_IF_ERROR(file.Append(ids.data(), 8 * ids.size()));

  std::vector<float> room(std::min(kPieceValues, rows * definition.dim));
  ES_RETURN_IF_ERROR(InPieces(table, rows, 0, rows, progress, [&](int64_t first, int64_t count) {
    if (!definition.keys) {
      ids.resize(count);
      std::iota(ids.begin(), ids.end(), first);
    }
    const MatrixView weights{room.data(), definition.dtype, count, definition.dim};
    ES_RETURN_IF_ERROR(
        Read(table.state(), IndexView(ids).Slice(definition.keys ? first : 0, count), {weights}));
    return file.Append(weights.data, weights.bytes());
  }));
  return file.Commit();
}

absl::Status Import(const Table& table, const std::string& path, const std::string& tensor,
                    const Progress& progress) {
  const TableDefinition& definition = table.definition();
  ES_ASSIGN_OR_RETURN(const MappedWeights mapped, MapWeights(path, tensor));
  const WeightsFile& file = mapped.file;
  ES_RETURN_IF_ERROR(InTable(table.name(), InFile(path, CheckFits(file, definition))));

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
                                                  const std::string& tensor) {
  ES_ASSIGN_OR_RETURN(const MappedWeights mapped, MapWeights(path, tensor));
  TableDefinition definition{.dim = mapped.file.cols(), .dtype = mapped.file.dtype()};
  if (mapped.file.has_ids()) {
    definition.keys = {.capacity = std::max<int64_t>(mapped.file.rows(), 1)};
  } else {
    definition.rows = mapped.file.rows();
  }
  return definition;
}

}  // namespace embedshard::client
