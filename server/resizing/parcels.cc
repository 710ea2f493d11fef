#include "server/resizing/parcels.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/status_macros.h"
#include "server/request/decode.h"
#include "server/storage/table_cut.h"
#include "table/row_field.h"
#include "wire/limits.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

// What a piece takes of a call beside its values.
constexpr int64_t kPieceBytes = 512;

// Enqueues the copy, from memory that the work holds.
template <typename T>
absl::Status Store(const std::vector<T>& values, void* to, wire::Work& work) {
  if (values.empty()) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const std::span<T> pinned, work.Pinned<T>(values.size()));
  std::ranges::copy(values, pinned.begin());
  return work.backend().Copy(pinned.data(), to, pinned.size_bytes());
}

// A directory's counts would go wrong on an id that comes twice.
absl::Status CheckKeys(IndexView keys, Shard& shard) {
  std::vector<int64_t> room(keys.size());
  ES_RETURN_IF_ERROR(shard.Watch(shard.backend().CopyNow(keys.data(), room.data(), keys.bytes())));
  return CheckDistinct(keys.At(room.data()));
}

absl::Status Unpack(const v1::PutRowsRequest::Piece& piece, const wire::Payload& payload,
                    ShardState& state) {
  Shard& shard = state.shard();
  const v1::WriteRowsRequest& rows = piece.rows();
  ES_ASSIGN_OR_RETURN(const Op op, DecodeRows(rows.table(), rows.ids(), payload, shard));
  if (!op.tables[0]->arriving() || op.id_count() == 0 || rows.has_make_room_after()) {
    return absl::InvalidArgumentError("want some ids of a partition that is arriving");
  }
  if (op.tables[0]->keyed()) {
    ES_RETURN_IF_ERROR(CheckKeys(op.features[0].ids, shard));
    ES_RETURN_IF_ERROR(state.Apply(change::DropKeys{op, piece.candidates()}).status());
  }
  if (piece.has_stamps()) {
    ES_ASSIGN_OR_RETURN(const auto usage, DecodeUsage(op, piece.stamps(), piece.uses(), payload));
    ES_RETURN_IF_ERROR(
        state.Apply(change::PutKeys{op, piece.candidates(), usage.first, usage.second}).status());
  }
  if (rows.fields().empty()) return absl::OkStatus();
  Timing timing;
  ES_ASSIGN_OR_RETURN(RowsOp write, Decode(rows, payload, shard, timing, IdForm::kRows));
  write.only_existing = true;
  return state.Apply(change::WriteRows{std::move(write)}).status();
}

}  // namespace

void Packer::Add(TablePartition& from, const TableLayout& next, const Listing& listing, Kind kind) {
  const int64_t id_bytes = 16 + (kind == Kind::kRows ? from.footprint().row_bytes : 0);
  const int64_t most = std::max<int64_t>(parcel_bytes_ / id_bytes, 1);
  const bool split = next.partitions() != from.placement().partitions;
  std::map<int32_t, Listing> shares;
  const auto flush = [&](int32_t partition, Listing& share) {
    const int64_t bytes = std::ssize(share.ids) * id_bytes;
    if (bytes > 0) Add({&from, std::exchange(share, {}), kind}, next, partition, bytes);
  };
  for (size_t i = 0; i < listing.ids.size(); ++i) {
    const int32_t partition = split ? next.placement.PartitionOf(listing.ids[i]) : from.partition();
    Listing& share = shares[partition];
    share.ids.push_back(next.placement.RowOf(listing.ids[i]));
    if (kind == Kind::kRows) share.slots.push_back(listing.slots[i]);
    if (!listing.stamps.empty()) {
      share.stamps.push_back(listing.stamps[i]);
      share.uses.push_back(listing.uses[i]);
    }
    if (std::ssize(share.ids) == most) flush(partition, share);
  }
  for (auto& [partition, share] : shares) flush(partition, share);
}

void Packer::Add(Piece piece, const TableLayout& next, int32_t partition, int64_t bytes) {
  const int32_t shard = next.owners[partition];
  const auto [open, fresh] = open_.try_emplace(shard, drafts_.size());
  if (fresh || drafts_[open->second].layout.size() + bytes +
                       kPieceBytes * std::ssize(drafts_[open->second].pieces) >
                   parcel_bytes_) {
    open->second = drafts_.size();
    drafts_.push_back({{shard}});
  }
  Draft& draft = drafts_[open->second];
  v1::PutRowsRequest::Piece& message = *draft.parcel.request.add_pieces();
  v1::WriteRowsRequest& rows = *message.mutable_rows();
  v1::TableRef& ref = *rows.mutable_table() = RefOf(*piece.from);
  ref.set_partitions(next.partitions());
  ref.set_partition(partition);
  ref.set_arriving(true);
  const int64_t count = std::ssize(piece.listing.ids);
  draft.layout.Add(v1::INT64, 8 * count, *rows.mutable_ids());
  message.set_candidates(piece.kind == Kind::kCandidates);
  if (!piece.listing.stamps.empty()) {
    draft.layout.Add(v1::INT32, 4 * count, *message.mutable_stamps());
    draft.layout.Add(v1::INT32, 4 * count, *message.mutable_uses());
  }
  for (const RowField field : FieldsOf(piece.from->definition())) {
    if (piece.kind != Kind::kRows) break;
    const FieldShape shape = *ShapeOf(field, piece.from->definition());
    v1::RowValues& values = *rows.add_fields();
    values.set_field(wire::Encode(field));
    draft.layout.AddMatrix({nullptr, shape.dtype, count, shape.width}, *values.mutable_values());
  }
  draft.pieces.push_back(std::move(piece));
}

absl::Status Packer::Fill(Draft& draft, wire::Work& work) {
  ES_ASSIGN_OR_RETURN(draft.parcel.payload, work.pools().NewPayload(draft.layout.size()));
  work.Hold(draft.parcel.payload.block);
  const auto at = [&](const v1::Tensor& tensor) {
    return draft.parcel.payload.data() + tensor.offset();
  };
  std::vector<Gathering> gatherings;
  for (int i = 0; i < std::ssize(draft.pieces); ++i) {
    const auto& [from, listing, kind] = draft.pieces[i];
    const v1::PutRowsRequest::Piece& message = draft.parcel.request.pieces(i);
    ES_RETURN_IF_ERROR(Store(listing.ids, at(message.rows().ids()), work));
    ES_RETURN_IF_ERROR(Store(listing.stamps, at(message.stamps()), work));
    ES_RETURN_IF_ERROR(Store(listing.uses, at(message.uses()), work));
    if (kind != Kind::kRows) continue;
    const int64_t count = std::ssize(listing.slots);
    int64_t* slots = nullptr;
    kernels::Carving carving;
    carving.Add(slots, count);
    ES_RETURN_IF_ERROR(work.Borrow(carving));
    ES_RETURN_IF_ERROR(Store(listing.slots, slots, work));
    Gathering& gathering = gatherings.emplace_back(Gathering{from, {slots, count}});
    for (const RowField field : FieldsOf(from->definition())) {
      const FieldShape shape = *ShapeOf(field, from->definition());
      const v1::RowValues& values =
          message.rows().fields(static_cast<int>(gathering.fields.size()));
      gathering.fields.push_back({at(values.values()), shape.dtype, count, shape.width});
    }
  }
  return GatherRows(gatherings, work);
}

absl::StatusOr<std::vector<Parcel>> Packer::Finish(wire::Work& work) {
  std::vector<Parcel> parcels;
  for (Draft& draft : drafts_) {
    ES_RETURN_IF_ERROR(Fill(draft, work));
    parcels.push_back(std::move(draft.parcel));
  }
  return parcels;
}

absl::Status Unpack(const v1::PutRowsRequest& request, const wire::Payload& payload,
                    ShardState& state) {
  for (const v1::PutRowsRequest::Piece& piece : request.pieces()) {
    ES_RETURN_IF_ERROR(Unpack(piece, payload, state));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::server
