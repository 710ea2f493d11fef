#include "server/checkpoint/exporter.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "server/checkpoint/saver.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

// A stock gRPC client takes messages of up to 4 MiB.
constexpr int64_t kPieceBytes = int64_t{3} << 20;
constexpr size_t kPiecesAhead = 8;
// A cursor over ids has a partition's place above this many bits, and a slot below.
constexpr int kSlotBits = 40;

}  // namespace

absl::StatusOr<std::unique_ptr<Exporter>> Exporter::Begin(Shard& shard, const SharedTable& table,
                                                          std::stop_token stop) {
  ES_ASSIGN_OR_RETURN(auto snapshot, Snapshot::Take(shard, {&table, 1}, /*incremental=*/false,
                                                    shard.limits().snapshot_bytes));
  std::unique_ptr<Exporter> exporter(new Exporter(std::move(snapshot)));
  exporter->reading_.emplace(std::move(stop), [&shard, self = exporter.get()](Pacer& pacer) {
    const FileSink sink = [&](v1::SavedFile& file, const DataFile& data,
                              std::string_view /*bytes*/) {
      return file.kind() == v1::SavedFile::ROWS ? self->Offer(data, pacer.stop) : absl::OkStatus();
    };
    absl::Status status = ReadSnapshot(shard, *self->snapshot_, sink, pacer);
    const MutexLock lock(self->mutex_);
    self->end_ = status;
    self->changed_.notify_all();
    return status;
  });
  return exporter;
}

absl::Status Exporter::Offer(const DataFile& rows, const std::stop_token& stop) {
  const ConstMatrixView weights = rows.fields[0].values;
  const int64_t most = kPieceBytes / (8 + weights.cols * SizeOf(weights.dtype));
  for (int64_t first = 0; first < weights.rows; first += most) {
    const ConstMatrixView own = weights.Rows(first, std::min(most, weights.rows - first));
    const std::span<const int64_t> ids = rows.ids.subspan(first, own.rows);
    v1::ExportResponse piece;
    piece.mutable_ids()->Add(ids.begin(), ids.end());
    piece.set_weights(own.data, own.bytes());
    MutexLock lock(mutex_);
    const auto has_room = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return pieces_.size() < kPiecesAhead;
    };
    if (!changed_.wait(lock, stop, has_room)) return absl::AbortedError("the lease has ended");
    pieces_.push_back(std::move(piece));
    changed_.notify_all();
  }
  return absl::OkStatus();
}

absl::Status Exporter::SendIds(int64_t cursor, v1::ExportResponse& reply) const {
  const std::vector<Snapshot::Table>& partitions = snapshot_->tables();
  const int64_t place = cursor >> kSlotBits;
  reply.set_done(place >= std::ssize(partitions) || !partitions[place].partition->keyed());
  if (reply.done()) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const Listing listing,
                      snapshot_->List(partitions[place], Listed::kRows,
                                      cursor - (place << kSlotBits), kPieceBytes / 8));
  reply.mutable_ids()->Add(listing.ids.begin(), listing.ids.end());
  reply.set_next(listing.next != 0 ? (place << kSlotBits) + listing.next
                                   : (place + 1) << kSlotBits);
  return absl::OkStatus();
}

absl::Status Exporter::SendRows(int64_t cursor, v1::ExportResponse& reply) {
  MutexLock lock(mutex_);
  if (cursor == first_ + 1 && !pieces_.empty()) {
    pieces_.pop_front();
    ++first_;
    changed_.notify_all();
  }
  if (cursor != first_) return absl::InvalidArgumentError("the cursor is out of turn");
  changed_.wait_for(lock, LongTask::kPatience, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !pieces_.empty() || end_;
  });
  ES_RETURN_IF_ERROR(end_.value_or(absl::OkStatus()));
  if (!pieces_.empty()) reply = pieces_.front();
  reply.set_next(cursor + (pieces_.empty() ? 0 : 1));
  reply.set_done(pieces_.empty() && end_);
  return absl::OkStatus();
}

absl::Status Exporter::Handle(const v1::ExportRequest& request, v1::ExportResponse& reply) {
  if (request.cursor() < 0) return absl::InvalidArgumentError("the cursor is negative");
  if (request.want() == v1::ExportRequest::IDS) return SendIds(request.cursor(), reply);
  if (request.want() == v1::ExportRequest::ROWS) return SendRows(request.cursor(), reply);
  *reply.mutable_definition() = wire::Encode(snapshot_->tables()[0].partition->definition());
  reply.set_step(snapshot_->tables()[0].step);
  for (const Snapshot::Table& own : snapshot_->tables()) reply.set_rows(reply.rows() + own.rows);
  return absl::OkStatus();
}

}  // namespace embedshard::server
