#include "client/admin/row_access.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/routing/route.h"
#include "client/routing/split.h"
#include "client/session/connection.h"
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
  const std::array given = {rows.weights, rows.accumulator, rows.exp_avg, rows.exp_avg_sq,
                            rows.linear};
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

// Some of the ids, with at most one partition's on each shard.
struct Piece {
  v1::TableRef RefFor(int shard) const {
    v1::TableRef ref = session.RefOf(table);
    ref.set_partition(partitions[shard]);
    return ref;
  }

  Session& session;
  const TableState& table;
  Workspace& workspace;
  std::vector<Share> shares;  // These two have one for each shard.
  std::vector<int32_t> partitions;
};

// Calls `move` with the ids in as many turns as a shard has partitions of the table.
absl::Status InTurns(Session& session, const TableState& table, IndexView ids,
                     absl::FunctionRef<absl::Status(std::span<const Piece>)> move) {
  ES_ASSIGN_OR_RETURN(Workspace* const workspace, session.context().WorkspaceOn(kHost));
  Split split;
  std::vector<kernels::Loan> memory;
  const Divisible list{&table, session.LayoutOf(table), {.ids = ids}, &split};
  ES_RETURN_IF_ERROR(
      workspace->Run(0, [&](wire::Work& work) { return Divide({&list, 1}, work, memory); }));
  std::vector<std::vector<int32_t>> held(session.shard_count());
  size_t turns = 1;
  for (int32_t partition = 0; partition < list.layout->partitions(); ++partition) {
    std::vector<int32_t>& own = held[list.layout->owners[partition]];
    own.push_back(partition);
    turns = std::max(turns, own.size());
  }
  std::vector<Piece> pieces;
  for (size_t turn = 0; turn < turns; ++turn) {
    Piece& piece = pieces.emplace_back(Piece{session, table, *workspace});
    for (const std::vector<int32_t>& own : held) {
      piece.shares.push_back(turn < own.size() ? split.shares[own[turn]] : Share());
      piece.partitions.push_back(own.empty() ? 0 : own[std::min(turn, own.size() - 1)]);
    }
  }
  return move(pieces);
}

template <typename View>
int64_t RowsInAPiece(const Session& session, const std::vector<Field<View>>& fields) {
  int64_t row_bytes = sizeof(int64_t);
  for (const Field<View>& field : fields) row_bytes += field.shape.RowBytes();
  const int64_t piece_bytes =
      std::min({kPieceBytes, session.max_message_bytes() / 2, session.max_update().bytes / 2});
  return std::max<int64_t>(piece_bytes / row_bytes, 1);
}

// Calls move(turns, fields) on one piece of the rows after another.
template <typename View, typename Move>
absl::Status InPieces(const TableState& table, IndexView ids,
                      const std::vector<Field<View>>& fields, int64_t piece_rows, Move move) {
  Connection& connection = *table.connection;
  ES_RETURN_IF_ERROR(connection.session()->CatchUp());
  const int64_t restores = connection.context().restores();
  for (int64_t begin = 0; begin < ids.size(); begin += piece_rows) {
    if (begin > 0) ES_RETURN_IF_ERROR(connection.context().CheckNotInterrupted());
    const int64_t count = std::min(piece_rows, ids.size() - begin);
    std::vector<Field<View>> slices = fields;
    for (Field<View>& slice : slices) slice.values = slice.values.Rows(begin, count);
    ES_RETURN_IF_ERROR(connection.Following([&](Session& session) {
      return InTurns(session, table, ids.Slice(begin, count),
                     [&](std::span<const Piece> turns) { return move(turns, slices); });
    }));
    if (ids.size() > piece_rows)
      ES_RETURN_IF_ERROR(connection.context().CheckNoRestoreSince(restores));
  }
  return absl::OkStatus();
}

// Makes a call whose request has the table and the shard's ids, unless there are none.
template <typename Request, typename Reply>
absl::Status AskAboutIds(const Piece& piece, int shard, Request& request, Reply& reply,
                         ShardCall& call) {
  const Share& share = piece.shares[shard];
  if (share.empty()) return absl::OkStatus();
  *request.mutable_table() = piece.RefFor(shard);
  wire::PayloadLayout layout;
  layout.AddIndices(share.feature.ids, *request.mutable_ids());
  call = {&request, &reply};
  ES_ASSIGN_OR_RETURN(call.payload,
                      piece.session.transport().NewPayload(shard, piece.workspace, layout.size()));
  std::memcpy(call.payload.data(), share.feature.ids.data(), share.feature.ids.bytes());
  return absl::OkStatus();
}

absl::Status ReadPiece(const Piece& piece, const std::vector<Field<MatrixView>>& fields) {
  const int shards = piece.session.shard_count();
  std::vector<v1::ReadRowsRequest> requests(shards);
  std::vector<v1::ReadRowsResponse> replies(shards);
  std::vector<ShardCall> calls(shards);
  for (int shard = 0; shard < shards; ++shard) {
    const Share& share = piece.shares[shard];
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
    const Share& share = piece.shares[shard];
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
absl::Status WriteAtOnce(std::span<const Piece> turns,
                         const std::vector<Field<ConstMatrixView>>& fields) {
  const Piece& first = turns[0];
  Parts parts = NewParts(first.session);
  parts.workspace = &first.workspace;
  std::vector<kernels::RowCopy> gathers;
  for (int shard = 0; shard < first.session.shard_count(); ++shard) {
    Parts::ForShard& part = parts.shards[shard];
    wire::PayloadLayout layout;
    std::vector<std::pair<const Share*, const v1::WriteRowsRequest*>> written;
    for (const Piece& piece : turns) {
      const Share& share = piece.shares[shard];
      if (share.empty() && !written.empty()) continue;
      v1::WriteRowsRequest& request =
          written.empty() ? *part.message.mutable_write() : *part.message.add_more_writes();
      *request.mutable_table() = piece.RefFor(shard);
      layout.AddIndices(share.feature.ids, *request.mutable_ids());
      for (const auto& [field, shape, values] : fields) {
        v1::RowValues& message = *request.add_fields();
        message.set_field(wire::Encode(field));
        layout.AddMatrix({nullptr, shape.dtype, share.rows(), shape.width},
                         *message.mutable_values());
      }
      written.emplace_back(&share, &request);
    }
    ES_ASSIGN_OR_RETURN(
        part.payload, first.session.transport().NewPayload(shard, first.workspace, layout.size()));
    for (const auto& [share, request] : written) {
      if (share->empty()) continue;
      const IndexView ids = share->feature.ids;
      std::memcpy(part.payload.data() + request->ids().offset(), ids.data(), ids.bytes());
      for (int i = 0; i < std::ssize(fields); ++i) {
        const MatrixView place{part.payload.data() + request->fields(i).values().offset(),
                               fields[i].shape.dtype, share->rows(), fields[i].shape.width};
        gathers.push_back({fields[i].values, place, share->places});
      }
    }
  }
  ES_RETURN_IF_ERROR(
      first.workspace.Run(0, [&](wire::Work& work) { return work.backend().CopyRows(gathers); }));
  return PartSender::SendAlone(*first.table.connection, v1::PartRequest::WRITE, std::move(parts));
}

// `new_ids` counts, for each partition, those of the pieces so far.
absl::Status MakeRoomForPiece(const Piece& piece, std::map<int32_t, int64_t>& new_ids) {
  const int shards = piece.session.shard_count();
  std::vector<v1::WriteRowsRequest> requests(shards);
  std::vector<v1::WriteRowsResponse> replies(shards);
  std::vector<ShardCall> calls(shards);
  for (int shard = 0; shard < shards; ++shard) {
    requests[shard].set_make_room_after(new_ids[piece.partitions[shard]]);
    ES_RETURN_IF_ERROR(AskAboutIds(piece, shard, requests[shard], replies[shard], calls[shard]));
  }
  CallOptions options = piece.session.OptionsFor("Shard/WriteRows", &piece.workspace);
  options.writer = NewRandomName();  // So that it waits out a save, as the write will.
  piece.session.transport().Exchange(options, calls);
  for (int shard = 0; shard < shards; ++shard) {
    // An older shard finds no fields to write, and grows when it is written.
    if (!absl::IsInvalidArgument(calls[shard].status)) ES_RETURN_IF_ERROR(calls[shard].status);
    new_ids[piece.partitions[shard]] += replies[shard].new_ids();
  }
  return absl::OkStatus();
}

absl::Status MakeRoomInPieces(const TableState& table, IndexView ids, int64_t piece_rows) {
  if (!MayGrow(table.definition())) return absl::OkStatus();
  // The room that has been made does not move in a resize, so the write may have to make more.
  std::map<int64_t, std::map<int32_t, int64_t>> new_ids;  // By layout version.
  return InPieces<MatrixView>(
      table, ids, {}, piece_rows, [&](std::span<const Piece> turns, auto& /*none*/) {
        for (const Piece& piece : turns) {
          ES_RETURN_IF_ERROR(MakeRoomForPiece(piece, new_ids[piece.session.version()]));
        }
        return absl::OkStatus();
      });
}

absl::Status AddIds(const Session& session, const TableState& table, std::vector<int64_t>& ids) {
  const std::vector<Expectation> expected = session.transport().expectations();
  const SharedLayout layout = session.LayoutOf(table);
  for (int32_t partition = 0; partition < layout->partitions(); ++partition) {
    const int shard = layout->owners[partition];
    v1::ListIdsRequest request;
    *request.mutable_table() = session.RefOf(table);
    request.mutable_table()->set_partition(partition);
    request.set_epoch(expected[shard].epoch);
    do {
      ES_RETURN_IF_ERROR(session.context().CheckNotInterrupted());
      ES_ASSIGN_OR_RETURN(const auto reply,
                          session.CallOne<v1::ListIdsResponse>(shard, "Shard/ListIds", request));
      ids.insert(ids.end(), reply.ids().begin(), reply.ids().end());
      request.set_cursor(reply.next());
    } while (request.cursor() != 0);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Read(const TableState& table, IndexView ids, const Rows& rows) {
  const std::string& name = table.definition().name;
  const auto fields =
      table.connection->Rechecking([&] { return GivenFields(table.definition(), ids, rows); });
  ES_RETURN_IF_ERROR(InTable(name, fields.status()));
  for (const auto& field : *fields) ES_RETURN_IF_ERROR(InTable(name, CheckNoOverlap(field)));
  return InPieces(table, ids, *fields, RowsInAPiece(*table.connection->session(), *fields),
                  [](std::span<const Piece> turns, const auto& slices) {
                    for (const Piece& piece : turns) {
                      ES_RETURN_IF_ERROR(ReadPiece(piece, slices));
                    }
                    return absl::OkStatus();
                  });
}

absl::Status Write(const TableState& table, IndexView ids, const ConstRows& rows) {
  const std::string& name = table.definition().name;
  const auto fields =
      table.connection->Rechecking([&] { return GivenFields(table.definition(), ids, rows); });
  ES_RETURN_IF_ERROR(InTable(name, fields.status()));
  ES_RETURN_IF_ERROR(InTable(name, CheckDistinct(ids)));
  for (const auto& [field, shape, values] : *fields) {
    ES_RETURN_IF_ERROR(InTable(name, CheckValues(field, values, shape.dtype)));
  }
  const int64_t piece_rows = RowsInAPiece(*table.connection->session(), *fields);
  // One piece on one shard is written whole or not at all.
  const std::shared_ptr<Session> session = table.connection->session();
  if (session->shard_count() > 1 || session->LayoutOf(table)->partitions() > 1 ||
      ids.size() > piece_rows) {
    ES_RETURN_IF_ERROR(MakeRoomInPieces(table, ids, piece_rows));
  }
  return InPieces(table, ids, *fields, piece_rows, WriteAtOnce);
}

absl::Status MakeRoom(const TableState& table, IndexView ids) {
  ES_ASSIGN_OR_RETURN(const FieldShape shape, ShapeOf(RowField::kWeights, table.definition()));
  const std::vector<Field<MatrixView>> weights = {{RowField::kWeights, shape}};
  return MakeRoomInPieces(table, ids, RowsInAPiece(*table.connection->session(), weights));
}

absl::StatusOr<std::vector<int64_t>> ListIds(const TableState& table) {
  ES_RETURN_IF_ERROR(table.connection->session()->CatchUp());
  std::vector<int64_t> ids;
  ES_RETURN_IF_ERROR(table.connection->Following([&](const Session& session) {
    ids.clear();
    return AddIds(session, table, ids);
  }));
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  return ids;
}

}  // namespace embedshard::client
