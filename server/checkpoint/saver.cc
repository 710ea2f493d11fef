#include "server/checkpoint/saver.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <optional>
#include <thread>

#include "absl/strings/str_format.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "server/storage/listing.h"
#include "wire/stored/data_file.h"
#include "wire/stored/manifest.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

// Bounds the lists that go with a file of narrow rows.
constexpr int64_t kMostRowsInAFile = 1 << 18;

using Kind = v1::SavedFile::Kind;
using When = RowsAside::When;

int64_t RowBytes(const Snapshot::Table& table, Kind kind) {
  return 8 + (kind == v1::SavedFile::ROWS ? BytesPerRow(table.partition->definition()) : 8);
}

// A multiple of 8, so that every tensor of a full file is aligned for the fastest kernels.
int64_t RowsInAFile(const Snapshot::Table& table, Kind kind) {
  return std::min((kLargestFileBytes - kHeaderRoom) / RowBytes(table, kind), kMostRowsInAFile) / 8 *
         8;
}

// A file that is being made in memory, with its header written.
struct Draft {
  Draft(const Snapshot::Table& table, Kind kind, int64_t rows, std::span<char> buffer)
      : tensors(TensorsOf(table.partition->definition(), kind, rows)),
        header(safetensors::MakeHeader(tensors)),
        data(table.partition->definition(), tensors, buffer.data()),
        bytes(buffer.data(), tensors.back().offset + tensors.back().bytes) {
    std::ranges::copy(header, buffer.data());
  }

  std::vector<safetensors::Entry> tensors;
  std::string header;
  DataFile data;
  std::string_view bytes;
};

class Saver {
 public:
  Saver(Shard& shard, const Snapshot& snapshot, const FileSink& sink, const std::string& folder,
        Pacer& pacer)
      : shard_(shard), snapshot_(snapshot), sink_(sink), folder_(folder), pacer_(pacer) {
    for (const Snapshot::Table& table : snapshot.tables()) Add(table);
  }

  absl::StatusOr<v1::SaveResponse> Run() {
    RowsAside* const aside = snapshot_.aside();
    // The other threads may all be waiting for the device, whose holder waits for room.
    std::jthread relief;
    if (aside != nullptr) relief = std::jthread([&] { aside->End(Relieve()); });
    absl::Status status = InParallel(
        files_, buffer_bytes_, shard_.backend(),
        [&](std::span<char> buffer) {
          absl::StatusOr<bool> more = WriteNext(buffer);
          if (aside != nullptr && !more.ok()) aside->End(more.status());
          return more;
        },
        /*pinned=*/!snapshot_.live());
    if (aside != nullptr) {
      aside->End(status);
      relief.join();
      status = aside->failure();
    }
    ES_RETURN_IF_ERROR(status);

    const MutexLock lock(mutex_);
    for (v1::SavedTable& table : *result_.mutable_tables()) {
      auto& files = *table.mutable_files();
      const auto empty = [](const v1::SavedFile& file) { return file.rows() == 0; };
      files.erase(std::remove_if(files.begin(), files.end(), empty), files.end());
    }
    return std::move(result_);
  }

 private:
  // One kind of file of one table.
  struct Series {
    const Snapshot::Table* table;
    Kind kind;
    Listed listed;
    int64_t cursor = 0;
  };
  struct Next {
    const Snapshot::Table* table;
    Listing listing;
    v1::SavedFile* file;  // Which only its own thread then touches.
  };

  void Add(const Snapshot::Table& table) {
    const TablePartition& partition = *table.partition;
    const MutexLock lock(mutex_);
    if (table.held->first() == table.partition) {
      v1::SavedTable& saved = *result_.add_tables();
      *saved.mutable_definition() = wire::Encode(partition.definition());
      saved.set_instance(partition.instance());
      saved.set_step(table.step);
      saved.set_space(partition.space());
      if (!table.held->layout.reason.empty()) {
        *saved.mutable_layout() = wire::Encode(table.held->layout);
      }
    }
    v1::SavedTable& saved = *entries_.emplace_back(&*result_.mutable_tables()->rbegin());
    saved.set_changed(saved.changed() || table.changed);
    if (table.changes_only) result_.add_increments(partition.name());
    if (partition.keyed()) Add({&table, v1::SavedFile::KEYS, Listed::kRows}, table.rows);
    Add({&table, v1::SavedFile::CANDIDATES, Listed::kCandidates}, table.candidates);
    Add({&table, v1::SavedFile::ROWS, table.changes_only ? Listed::kChangedRows : Listed::kRows},
        table.rows);
  }

  // `rows` is at least as many as it will list.
  void Add(const Series& series, int64_t rows) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (rows == 0) return;
    series_.push_back(series);
    const int64_t in_a_file = RowsInAFile(*series.table, series.kind);
    const int64_t row_bytes = RowBytes(*series.table, series.kind);
    files_ += (rows + in_a_file - 1) / in_a_file;
    buffer_bytes_ = std::max(buffer_bytes_, kHeaderRoom + std::min(rows, in_a_file) * row_bytes);
    pacer_.total_bytes += rows * row_bytes;
  }

  v1::SavedFile* NewFile(const Snapshot::Table& table, Kind kind)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    v1::SavedFile* const file = entries_[&table - snapshot_.tables().data()]->add_files();
    file->set_path(
        absl::StrFormat("%s/shard-%d-%06d.safetensors", folder_, shard_.id().index, named_++));
    file->set_kind(kind);
    file->set_part(table.partition->partition());
    file->set_parts(table.partition->placement().partitions);
    return file;
  }

  absl::StatusOr<std::optional<Next>> TakeNext() {
    const MutexLock lock(mutex_);
    while (!series_.empty()) {
      const auto [table, kind, listed, cursor] = series_.front();
      ES_ASSIGN_OR_RETURN(Listing listing,
                          snapshot_.List(*table, listed, cursor, RowsInAFile(*table, kind)));
      series_.front().cursor = listing.next;
      if (listing.next == 0) series_.pop_front();
      if (!listing.ids.empty()) return Next{table, std::move(listing), NewFile(*table, kind)};
    }
    return std::nullopt;
  }

  // The kernels gather straight into the file's memory, or its like on the GPU. Rows that have been
  // set aside are left out.
  absl::StatusOr<std::optional<Draft>> ReadRows(const Next& next, std::span<char> buffer) {
    const std::shared_ptr<TablePartition>& table = next.table->partition;
    const int64_t listed = std::ssize(next.listing.slots);
    ES_ASSIGN_OR_RETURN(const kernels::Loan memory, shard_.pools().pinned().Borrow(listed * 8));
    std::ranges::copy(next.listing.slots, memory->buffer.data<int64_t>());
    char* const staging = snapshot_.staging();
    std::optional<MutexLock> turn;
    if (staging != nullptr) turn.emplace(staging_mutex_);
    std::optional<Draft> draft;
    Timing timing;
    ES_RETURN_IF_ERROR(shard_.Hold({&table, 1}, timing, [&](wire::Work& work) -> absl::Status {
      Claimed own{memory->buffer.data<int64_t>(), nullptr, listed};
      if (snapshot_.live()) {
        const RowLists lists{table.get(), {IndexView(own.rows, listed)}};
        ES_ASSIGN_OR_RETURN(const std::vector<Claimed> claims, Claim({&lists, 1}, work));
        if (claims[0].count < listed) own = claims[0];
      }
      if (own.count == 0) return absl::OkStatus();
      draft.emplace(*next.table, v1::SavedFile::ROWS, own.count, buffer);
      const DataFile data(table->definition(), draft->tensors,
                          staging != nullptr ? staging : buffer.data());
      Gathering gathering{table.get(), {own.rows, own.count}};
      for (const RowsOp::Field& field : data.fields) gathering.fields.push_back(field.values);
      ES_RETURN_IF_ERROR(GatherRows({&gathering, 1}, work));
      if (own.ids == nullptr) return absl::OkStatus();
      return work.backend().Copy(own.ids, data.ids.data(), data.ids.size_bytes());
    }));
    if (draft && staging != nullptr) {
      const int64_t first = draft->tensors[0].offset;
      ES_RETURN_IF_ERROR(Download(shard_.pools(), staging + first, buffer.data() + first,
                                  std::ssize(draft->bytes) - first));
    }
    if (draft && std::ssize(draft->data.ids) == listed) {
      std::ranges::copy(next.listing.ids, draft->data.ids.begin());
    }
    return draft;
  }

  absl::Status Write(const Draft& draft, v1::SavedFile& file) {
    file.set_bytes(std::ssize(draft.bytes));

    file.set_rows(std::ssize(draft.data.ids));
    ES_RETURN_IF_ERROR(sink_(file, draft.data, draft.bytes));
    pacer_.bytes += std::ssize(draft.bytes);
    return absl::OkStatus();
  }

  absl::Status WriteListed(const Next& next, std::span<char> buffer) {
    if (next.file->kind() == v1::SavedFile::ROWS) {
      ES_ASSIGN_OR_RETURN(const std::optional<Draft> draft, ReadRows(next, buffer));
      return draft ? Write(*draft, *next.file) : absl::OkStatus();
    }
    const Draft draft(*next.table, next.file->kind(), std::ssize(next.listing.ids), buffer);
    std::ranges::copy(next.listing.ids, draft.data.ids.begin());
    std::ranges::copy(next.listing.stamps, draft.data.stamps);
    std::ranges::copy(next.listing.uses, draft.data.uses);
    return Write(draft, *next.file);
  }

  std::vector<RowsAside::Piece> TakeAside(When when) const {
    if (snapshot_.aside() == nullptr) return {};
    return snapshot_.aside()->Take(when, [&](size_t table) {
      return RowsInAFile(snapshot_.tables()[table], v1::SavedFile::ROWS);
    });
  }

  absl::Status WriteAside(std::vector<RowsAside::Piece> pieces, std::span<char> buffer) {
    const Snapshot::Table& table = snapshot_.tables()[pieces[0].table];
    int64_t rows = 0;
    for (const RowsAside::Piece& piece : pieces) rows += piece.rows;
    const Draft draft(table, v1::SavedFile::ROWS, rows, buffer);
    int64_t first = 0;
    for (RowsAside::Piece& piece : pieces) {
      const RowBlock block(table.partition->definition(), piece.rows,
                           piece.memory->data() + piece.offset);
      std::copy_n(block.ids, piece.rows, &draft.data.ids[first]);
      for (size_t i = 0; i < block.fields.size(); ++i) {
        const int64_t bytes = ConstMatrixView(block.fields[i]).bytes();
        std::memcpy(
            static_cast<char*>(draft.data.fields[i].values.data) + bytes / piece.rows * first,
            block.fields[i].data, bytes);
      }
      first += piece.rows;
      piece.memory.reset();
    }
    MutexLock lock(mutex_);
    v1::SavedFile& file = *NewFile(table, v1::SavedFile::ROWS);
    lock.unlock();
    return Write(draft, file);
  }

  // Rows that have been set aside wait, while there is room, so that they fill their files.
  absl::StatusOr<bool> WriteNext(std::span<char> buffer) {
    ES_RETURN_IF_ERROR(pacer_.CheckGoingOn());
    if (snapshot_.aside() != nullptr) ES_RETURN_IF_ERROR(snapshot_.aside()->failure());
    std::vector<RowsAside::Piece> pieces = TakeAside(When::kIfCrowded);
    if (pieces.empty()) {
      ES_ASSIGN_OR_RETURN(const std::optional<Next> next, TakeNext());
      if (next) {
        ES_RETURN_IF_ERROR(WriteListed(*next, buffer));
        return true;
      }
      pieces = TakeAside(When::kAlways);
    }
    if (pieces.empty()) return false;
    ES_RETURN_IF_ERROR(WriteAside(std::move(pieces), buffer));
    return true;
  }

  absl::Status Relieve() {
    kernels::Buffer buffer;
    while (true) {
      std::vector<RowsAside::Piece> pieces = TakeAside(When::kOnceCrowded);
      if (pieces.empty()) return absl::OkStatus();
      if (buffer.size() == 0) {
        ES_ASSIGN_OR_RETURN(buffer, kernels::AllocateOnHost(buffer_bytes_));
      }
      ES_RETURN_IF_ERROR(WriteAside(std::move(pieces), {buffer.data<char>(), buffer.size()}));
    }
  }

  Shard& shard_;
  const Snapshot& snapshot_;
  const FileSink& sink_;
  const std::string& folder_;
  Pacer& pacer_;
  int64_t files_ = 0;
  int64_t buffer_bytes_ = 0;
  Mutex staging_mutex_;
  Mutex mutex_;
  v1::SaveResponse result_ ABSL_GUARDED_BY(mutex_);
  std::vector<v1::SavedTable*> entries_ ABSL_GUARDED_BY(mutex_);  // In that, of each partition.
  std::deque<Series> series_ ABSL_GUARDED_BY(mutex_);
  int named_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

absl::Status ReadSnapshot(Shard& shard, const Snapshot& snapshot, const FileSink& sink,
                          Pacer& pacer) {
  return Saver(shard, snapshot, sink, "", pacer).Run().status();
}

absl::StatusOr<v1::SaveResponse> SaveTables(Shard& shard, const Snapshot& snapshot,
                                            const Store& store, const std::string& folder,
                                            Pacer& pacer) {
  ES_RETURN_IF_ERROR(store.files().MakeFolder(store.PathOf(folder)));
  const FileSink write = [&](v1::SavedFile& file, const DataFile& /*data*/,
                             std::string_view bytes) {
    file.set_checksum(Checksum(bytes));
    return store.files().Write(store.PathOf(file.path()), bytes);
  };
  ES_ASSIGN_OR_RETURN(v1::SaveResponse result, Saver(shard, snapshot, write, folder, pacer).Run());
  ES_RETURN_IF_ERROR(store.SyncUpFrom(folder));
  return result;
}

}  // namespace embedshard::server
