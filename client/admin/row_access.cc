#include "client/admin/row_access.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/routing/route.h"
#include "client/routing/split.h"
#include "client/session/session.h"
#include "client/update/part_sender.h"
#include "embedshard/v1/shard.pb.h"
#include "kernels/check.h"
#include "table/checks.h"
#include "table/row_field.h"
#include "wire/table_codec.h"
#include "wire/tensor_codec.h"

namespace embedshard::client {
namespace {

// Large enough to hide a round trip; small enough that training goes on between pieces.
constexpr int64_t kPieceBytes = int64_t{16} << 20;

template <typename View>
struct Field {
  RowField field;
  FieldShape shape;
  View values;
};

// The matrices that are given, once they and the ids have been checked.
template <typename View>
absl::StatusOr<std::vector<Field<View>>> GivenFields(const TableDefinition& table, IndexView ids,
                                                     const BasicRows<View>& rows) {
  if (!table.keys) ES_RETURN_IF_ERROR(kernels::CheckIds(ids, table.rows));
  const std::array given = {rows.weights, rows.accumulator, rows.exp_avg, rows.exp_avg_sq};
  std::vector<Field<View>> fields;
  for (const RowField field : kRowFields) {
    const std::optional<View>& values = given[static_cast<size_t>(field)];
    if (!values) continue;
    ES_ASSIGN_OR_RETURN(const FieldShape shape, ShapeOf(field, table));
    ES_RETURN_IF_ERROR(CheckMatrix(*values, ids.size(), shape.width, NameOf(field)));
    fields.push_back({field, shape, *values});
  }
  if (fields.empty()) return absl::InvalidArgumentError("got no weights and no optimizer state");
  return fields;
}

absl::Status CheckNoOverlap(const Field<MatrixView>& field) {
  const MatrixView& m = field.values;
  const int64_t row_stride = std::abs(m.row_stride);
  const int64_t col_stride = std::abs(m.col_stride);
  const auto nested = [](int64_t inner, int64_t inner_stride, int64_t outer, int64_t outer_stride) {
    return (inner <= 1 || inner_stride > 0) &&
           (outer <= 1 || outer_stride > (inner - 1) * inner_stride);
  };
  if (m.rows == 0 || nested(m.cols, col_stride, m.rows, row_stride) ||
      nested(m.rows, row_stride, m.cols, col_stride)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has strides %d and %d, want elements that do not overlap",
                      NameOf(field.field), m.row_stride, m.col_stride));
}

// Some of the ids, divided among the shards.
struct Piece {
  Session& session;
  const TableState& table;
  Workspace& workspace;
  Split split;
  std::vector<kernels::Loan> memory;
};

template <typename View>
int64_t RowsInAPiece(const Session& session, const std::vector<Field<View>>& fields) {
  int64_t row_bytes = sizeof(int64_t);
  for (const Field<View>& field : fields) row_bytes += field.shape.RowBytes();
  const int64_t piece_bytes =
      std::min({kPieceBytes, session.max_message_bytes() / 2, session.max_update().bytes / 2});
  return std::max<int64_t>(piece_bytes / row_bytes, 1);
}

// Calls move(piece, fields) on one piece of the rows after another.
template <typename View, typename Move>
absl::Status InPieces(const TableState& table, IndexView ids,
                      const std::vector<Field<View>>& fields, int64_t piece_rows, Move move) {
  Session& session = *table.session;
  ES_RETURN_IF_ERROR(session.CatchUp());
  ES_ASSIGN_OR_RETURN(Workspace* const workspace, session.WorkspaceOn(kHost));

  const std::vector<Expectation> expected = session.transport().expectations();
  for (int64_t begin = 0; begin < ids.size(); begin += piece_rows) {
    if (begin > 0) ES_RETURN_IF_ERROR(session.CheckNotInterrupted());
    const int64_t count = std::min(piece_rows, ids.size() - begin);
    Piece piece{session, table, *workspace};
    const Divisible list{&table, {.ids = ids.Slice(begin, count)}, &piece.split};
    ES_RETURN_IF_ERROR(workspace->Run(
        0, [&](wire::Work& work) { return Divide({&list, 1}, work, piece.memory); }));
    std::vector<Field<View>> slices = fields;
    for (Field<View>& slice : slices) slice.values = slice.values.Rows(begin, count);
    ES_RETURN_IF_ERROR(move(piece, slices));
    if (ids.size() > piece_rows)
      ES_RETURN_IF_ERROR(session.transport().CheckStillExpects(expected));
  }
  return absl::OkStatus();
}

// The ids come first in the payload.
absl::StatusOr<wire::Payload> NewPayload(const Piece& piece, int shard, int64_t size) {
  ES_ASSIGN_OR_RETURN(wire::Payload payload,
                      piece.session.transport().NewPayload(shard, piece.workspace, size));
  const IndexView ids = piece.split.shares[shard].feature.ids;
  if (!ids.empty()) std::memcpy(payload.data(), ids.data(), ids.bytes());
  return payload;
}

// Makes a call whose request has the table and the shard's ids, unless there are none.
template <typename Request, typename Reply>
absl::Status AskAboutIds(const Piece& piece, int shard, Request& request, Reply& reply,
                         ShardCall& call) {
  const Share& share = piece.split.shares[shard];
  if (share.empty()) return absl::OkStatus();
  *request.mutable_table() = RefOf(piece.table);
  wire::PayloadLayout layout;
  layout.AddIndices(share.feature.ids, *request.mutable_ids());
  call = {&request, &reply};
  ES_ASSIGN_OR_RETURN(call.payload, NewPayload(piece, shard, layout.size()));
  return absl::OkStatus();
}

absl::Status ReadPiece(const Piece& piece, const std::vector<Field<MatrixView>>& fields) {
  const int shards = piece.session.shard_count();
  std::vector<v1::ReadRowsRequest> requests(shards);
  std::vector<v1::ReadRowsResponse> replies(shards);
  std::vector<ShardCall> calls(shards);
  for (int shard = 0; shard < shards; ++shard) {
    const Share& share = piece.split.shares[shard];
    ES_RETURN_IF_ERROR(AskAboutIds(piece, shard, requests[shard], replies[shard], calls[shard]));
    for (const auto& field : fields) {
      requests[shard].add_fields(wire::Encode(field.field));
      calls[shard].reply_bytes += wire::Aligned(share.rows() * field.shape.RowBytes());
    }
  }
  piece.session.transport().Exchange(piece.session.OptionsFor("Shard/ReadRows", &piece.workspace),
                                     calls);
  ES_RETURN_IF_ERROR(FirstError(calls));

  std::vector<kernels::RowCopy> scatters;
  for (int shard = 0; shard < shards; ++shard) {
    const Share& share = piece.split.shares[shard];
    if (share.empty()) continue;
    if (replies[shard].fields_size() != std::ssize(fields)) {
      return absl::InternalError("a shard did not send the fields that were asked for");
    }
    wire::PayloadReader reader(calls[shard].reply_payload);
    for (int i = 0; i < std::ssize(fields); ++i) {
      const auto from = reader.Matrix(replies[shard].fields(i).values(), share.rows(),
                                      fields[i].shape.width, "a shard's reply");
      if (!from.ok()) return absl::InternalError(from.status().message());
      scatters.push_back({.from = *from, .to = fields[i].values, .to_rows = share.places});
    }
  }
  return piece.workspace.Run(0,
                             [&](wire::Work& work) { return work.backend().CopyRows(scatters); });
}

// Shards with no ids are called too: if one is lost, the others must know that it had been written.
absl::Status WritePiece(const Piece& piece, const std::vector<Field<ConstMatrixView>>& fields) {
  Parts parts = NewParts(piece.session);
  parts.workspace = &piece.workspace;
  std::vector<kernels::RowCopy> gathers;
  for (int shard = 0; shard < piece.session.shard_count(); ++shard) {
    const Share& share = piece.split.shares[shard];
    Parts::ForShard& part = parts.shards[shard];
    v1::WriteRowsRequest& request = *part.message.mutable_write();
    *request.mutable_table() = RefOf(piece.table);
    wire::PayloadLayout layout;
    layout.AddIndices(share.feature.ids, *request.mutable_ids());
    std::vector<MatrixView> places;
    for (const auto& [field, shape, values] : fields) {
      v1::RowValues& message = *request.add_fields();
      message.set_field(wire::Encode(field));
      places.push_back({nullptr, shape.dtype, share.rows(), shape.width});
      layout.AddMatrix(places.back(), *message.mutable_values());
    }
    ES_ASSIGN_OR_RETURN(part.payload, NewPayload(piece, shard, layout.size()));
    for (int i = 0; !share.empty() && i < std::ssize(fields); ++i) {
      places[i].data = part.payload.data() + request.fields(i).values().offset();
      gathers.push_back({fields[i].values, places[i], share.places});
    }
  }
  ES_RETURN_IF_ERROR(
      piece.workspace.Run(0, [&](wire::Work& work) { return work.backend().CopyRows(gathers); }));
  return PartSender::SendAlone(piece.session, v1::PartRequest::WRITE, std::move(parts));
}

// `new_ids` counts, for each shard, those of the pieces so far.
absl::Status MakeRoomForPiece(const Piece& piece, std::vector<int64_t>& new_ids) {
  const int shards = piece.session.shard_count();
  std::vector<v1::WriteRowsRequest> requests(shards);
  std::vector<v1::WriteRowsResponse> replies(shards);
  std::vector<ShardCall> calls(shards);
  for (int shard = 0; shard < shards; ++shard) {
    requests[shard].set_make_room_after(new_ids[shard]);
    ES_RETURN_IF_ERROR(AskAboutIds(piece, shard, requests[shard], replies[shard], calls[shard]));
  }
  CallOptions options = piece.session.OptionsFor("Shard/WriteRows", &piece.workspace);
  options.writer = NewRandomName();  // So that it waits out a save, as the write will.
  piece.session.transport().Exchange(options, calls);
  for (int shard = 0; shard < shards; ++shard) {
    // An older shard finds no fields to write, and grows when it is written.
    if (!absl::IsInvalidArgument(calls[shard].status)) ES_RETURN_IF_ERROR(calls[shard].status);
    new_ids[shard] += replies[shard].new_ids();
  }
  return absl::OkStatus();
}

absl::Status MakeRoomInPieces(const TableState& table, IndexView ids, int64_t piece_rows) {
  if (!MayGrow(table.definition)) return absl::OkStatus();
  std::vector<int64_t> new_ids(table.session->shard_count());
  return InPieces<MatrixView>(table, ids, {}, piece_rows, [&](const Piece& piece, auto& /*none*/) {
    return MakeRoomForPiece(piece, new_ids);
  });
}

}  // namespace

absl::Status Read(const TableState& table, IndexView ids, const Rows& rows) {
  const std::string& name = table.definition.name;
  const auto fields = GivenFields(table.definition, ids, rows);
  ES_RETURN_IF_ERROR(InTable(name, fields.status()));
  for (const auto& field : *fields) ES_RETURN_IF_ERROR(InTable(name, CheckNoOverlap(field)));
  return InPieces(table, ids, *fields, RowsInAPiece(*table.session, *fields), ReadPiece);
}

absl::Status Write(const TableState& table, IndexView ids, const ConstRows& rows) {
  const std::string& name = table.definition.name;
  const auto fields = GivenFields(table.definition, ids, rows);
  ES_RETURN_IF_ERROR(InTable(name, fields.status()));
  ES_RETURN_IF_ERROR(InTable(name, CheckDistinct(ids)));
  for (const auto& [field, shape, values] : *fields) {
    ES_RETURN_IF_ERROR(InTable(name, CheckValues(field, values, shape.dtype)));
  }
  const int64_t piece_rows = RowsInAPiece(*table.session, *fields);
  // One piece on one shard is written whole or not at all.
  if (table.shard_count > 1 || ids.size() > piece_rows) {
    ES_RETURN_IF_ERROR(MakeRoomInPieces(table, ids, piece_rows));
  }
  return InPieces(table, ids, *fields, piece_rows, WritePiece);
}

absl::Status MakeRoom(const TableState& table, IndexView ids) {
  ES_ASSIGN_OR_RETURN(const FieldShape shape, ShapeOf(RowField::kWeights, table.definition));
  const std::vector<Field<MatrixView>> weights = {{RowField::kWeights, shape}};
  return MakeRoomInPieces(table, ids, RowsInAPiece(*table.session, weights));
}

absl::StatusOr<std::vector<int64_t>> ListIds(const TableState& table) {
  Session& session = *table.session;
  ES_RETURN_IF_ERROR(session.CatchUp());
  const std::vector<Expectation> expected = session.transport().expectations();
  std::vector<int64_t> ids;
  for (int shard = 0; shard < session.shard_count(); ++shard) {
    v1::ListIdsRequest request;
    *request.mutable_table() = RefOf(table);
    request.set_epoch(expected[shard].epoch);
    do {
      ES_RETURN_IF_ERROR(session.CheckNotInterrupted());
      ES_ASSIGN_OR_RETURN(const auto reply,
                          session.CallOne<v1::ListIdsResponse>(shard, "Shard/ListIds", request));
      ids.insert(ids.end(), reply.ids().begin(), reply.ids().end());
      request.set_cursor(reply.next());
    } while (request.cursor() != 0);
  }
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  return ids;
}

}  // namespace embedshard::client
