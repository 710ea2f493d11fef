#include "server/checkpoint/saver.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "absl/strings/str_format.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "server/checkpoint/data_file.h"
#include "server/checkpoint/manifest.h"
#include "server/storage/listing.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

constexpr int64_t kHeaderRoom = 1024;
// Bounds the lists that go with a file of narrow rows.
constexpr int64_t kMostRowsInAFile = 1 << 18;

// One kind of file of one table.
struct Series {
  int64_t RowBytes() const {
    return 8 + (kind == v1::SavedFile::ROWS ? BytesPerRow(table->definition()) : 8);
  }
  // A multiple of 8, so that every tensor of a full file is aligned for the fastest kernels.
  int64_t RowsInAFile() const {
    return std::min((kLargestFileBytes - kHeaderRoom) / RowBytes(), kMostRowsInAFile) / 8 * 8;
  }

  std::shared_ptr<TablePartition> table;
  v1::SavedTable* saved;
  v1::SavedFile::Kind kind;
  Listed listed;
  int64_t cursor = 0;
};

class Saver {
 public:
  Saver(Shard& shard, const Store& store, const std::string& folder, Pacer& pacer)
      : shard_(shard), store_(store), folder_(folder), pacer_(pacer) {}

  // `rows` is at least as many as it will list.
  void Add(const Series& series, int64_t rows) {
    if (rows == 0) return;
    const MutexLock lock(mutex_);
    series_.push_back(series);
    files_ += (rows + series.RowsInAFile() - 1) / series.RowsInAFile();
    buffer_bytes_ = std::max(
        buffer_bytes_, kHeaderRoom + std::min(rows, series.RowsInAFile()) * series.RowBytes());
    pacer_.total_bytes += rows * series.RowBytes();
  }

  absl::Status Run() {
    return InParallel(files_, buffer_bytes_, shard_.backend(),
                      [this](std::span<char> buffer) { return WriteNext(buffer); });
  }

 private:
  struct Next {
    Series series;
    Listing listing;
    v1::SavedFile* file;  // Which only its own thread then touches.
  };

  absl::StatusOr<std::optional<Next>> TakeNext() {
    const MutexLock lock(mutex_);
    while (!series_.empty()) {
      Next next{series_.front()};
      const Series& series = next.series;
      Timing timing;
      ES_RETURN_IF_ERROR(shard_.Hold({&series.table, 1}, timing, [&](wire::Work& work) {
        ES_ASSIGN_OR_RETURN(next.listing, ListIds(*series.table, series.listed, series.cursor,
                                                  series.RowsInAFile(), work.backend()));
        return absl::OkStatus();
      }));
      series_.front().cursor = next.listing.next;
      if (next.listing.next == 0) series_.pop_front();
      if (next.listing.ids.empty()) continue;
      next.file = series.saved->add_files();
      next.file->set_path(
          absl::StrFormat("%s/shard-%d-%06d.safetensors", folder_, shard_.id().index, written_++));
      return next;
    }
    return std::nullopt;
  }

  // The kernels gather straight into the file's memory.
  absl::Status ReadRows(const std::shared_ptr<TablePartition>& table, const DataFile& data) {
    ES_ASSIGN_OR_RETURN(const kernels::Loan memory,
                        shard_.pools().pinned().Borrow(std::ssize(data.ids) * 8));
    auto* const rows = memory->buffer.data<int64_t>();
    const kernels::Placement placement = table->layout().placement;
    std::ranges::transform(data.ids, rows, [&](int64_t id) { return placement.RowOf(id); });
    RowsOp op{{.tables = {table}, .features = {{.ids = {rows, std::ssize(data.ids)}}}},
              data.fields};
    Timing timing;
    return shard_.Read(op, timing);
  }

  absl::StatusOr<bool> WriteNext(std::span<char> buffer) {
    ES_RETURN_IF_ERROR(pacer_.CheckGoingOn());
    ES_ASSIGN_OR_RETURN(const std::optional<Next> next, TakeNext());
    if (!next) return false;
    const auto& [series, listing, file] = *next;
    const TableDefinition& definition = series.table->definition();
    std::vector<safetensors::Entry> tensors =
        TensorsOf(definition, series.kind, std::ssize(listing.ids));
    std::ranges::copy(safetensors::MakeHeader(tensors), buffer.data());
    const DataFile data(definition, tensors, buffer.data());
    std::ranges::copy(listing.ids, data.ids.begin());
    if (series.kind == v1::SavedFile::ROWS) {
      ES_RETURN_IF_ERROR(ReadRows(series.table, data));
    } else {
      std::ranges::copy(listing.stamps, data.stamps);
      std::ranges::copy(listing.uses, data.uses);
    }

    const std::string_view bytes(buffer.data(), tensors.back().offset + tensors.back().bytes);
    file->set_kind(series.kind);
    file->set_bytes(std::ssize(bytes));
    file->set_checksum(Checksum(bytes));
    file->set_rows(std::ssize(listing.ids));
    file->set_part(series.table->partition());
    file->set_parts(series.table->layout().placement.partitions);
    ES_RETURN_IF_ERROR(store_.files().Write(store_.PathOf(file->path()), bytes));
    pacer_.bytes += std::ssize(bytes);
    return true;
  }

  Shard& shard_;
  const Store& store_;
  const std::string& folder_;
  Pacer& pacer_;
  int64_t files_ = 0;
  int64_t buffer_bytes_ = 0;
  Mutex mutex_;
  std::deque<Series> series_ ABSL_GUARDED_BY(mutex_);
  int written_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

absl::StatusOr<v1::SaveResponse> SaveTables(Shard& shard, const Store& store,
                                            const std::string& folder, bool incremental,
                                            Pacer& pacer) {
  v1::SaveResponse result;
  Saver saver(shard, store, folder, pacer);
  const std::vector<std::shared_ptr<TablePartition>> tables = shard.Tables();
  Timing timing;
  ES_RETURN_IF_ERROR(shard.Hold(tables, timing, [&](wire::Work& /*work*/) {
    for (const std::shared_ptr<TablePartition>& table : tables) {
      v1::SavedTable* const saved = result.add_tables();
      *saved->mutable_definition() = wire::Encode(table->definition());
      saved->set_instance(table->instance());
      saved->set_step(table->counters().step);
      saved->set_changed(table->counters().changed);
      const Storage& storage = table->storage();
      const bool changes_only = incremental && storage.changes;
      if (changes_only) result.add_increments(table->name());
      const int64_t rows = table->counters().rows;
      if (storage.keys) saver.Add({table, saved, v1::SavedFile::KEYS, Listed::kRows}, rows);
      if (storage.candidates) {
        saver.Add({table, saved, v1::SavedFile::CANDIDATES, Listed::kCandidates},
                  storage.candidates->live());
      }
      saver.Add(
          {table, saved, v1::SavedFile::ROWS, changes_only ? Listed::kChangedRows : Listed::kRows},
          rows);
    }
    return absl::OkStatus();
  }));
  ES_RETURN_IF_ERROR(store.files().MakeFolder(store.PathOf(folder)));
  ES_RETURN_IF_ERROR(saver.Run());
  ES_RETURN_IF_ERROR(store.SyncUpFrom(folder));
  return result;
}

}  // namespace embedshard::server
