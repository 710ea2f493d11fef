#include "client/files/export.h"

#include <algorithm>
#include <numeric>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/periodic.h"
#include "base/status_macros.h"
#include "client/admin/lease.h"
#include "client/admin/long_calls.h"
#include "client/admin/row_access.h"
#include "client/files/export_file.h"
#include "client/files/opened_checkpoint.h"
#include "client/session/connection.h"
#include "embedshard/client/saved_checkpoint.h"
#include "table/checks.h"
#include "wire/table_codec.h"

namespace embedshard::client {
namespace {

using Want = v1::ExportRequest::Want;

std::span<const int64_t> IdsOf(const v1::ExportResponse& piece) {
  return {piece.ids().data(), static_cast<size_t>(piece.ids_size())};
}

void Report(const ExportFile& file, const Progress& progress) {
  const int64_t row_bytes = file.table().dim * SizeOf(file.table().dtype);
  if (progress) progress(file.rows_added() * row_bytes, file.rows() * row_bytes);
}

// Passes on the pieces of all shards. Those that are done are still asked, to renew their leases.
absl::Status Drain(const Session& session, v1::ExportRequest request, Want want,
                   absl::FunctionRef<absl::Status(const v1::ExportResponse&)> take) {
  request.set_want(want);
  std::vector<v1::ExportRequest> own(session.shard_count(), request);
  Requests requests;
  for (const v1::ExportRequest& each : own) requests.push_back(&each);
  for (int left = session.shard_count(); left > 0;) {
    ES_RETURN_IF_ERROR(session.context().CheckNotInterrupted());
    const auto replies = session.Call<v1::ExportResponse>("Checkpoints/Export", requests);
    ES_RETURN_IF_ERROR(FirstError(replies));
    for (size_t shard = 0; shard < own.size(); ++shard) {
      if (own[shard].want() != want) continue;
      if (!replies[shard]->ids().empty()) ES_RETURN_IF_ERROR(take(*replies[shard]));
      own[shard].set_cursor(replies[shard]->next());
      if (!replies[shard]->done()) continue;
      own[shard].set_want(v1::ExportRequest::CUT);
      --left;
    }
  }
  return absl::OkStatus();
}

// For long work between two calls: keeps the lease for as long as it lives.
std::jthread KeepRenewing(const Session& session, const v1::ExportRequest& request) {
  return Every(std::chrono::seconds(2), [&](const std::function<bool()>& stopped) {
    CallOptions options = session.OptionsFor("Checkpoints/Export");
    options.interrupted = &stopped;
    session.transport().Ask<v1::ExportResponse>(options, Requests(session.shard_count(), &request));
  });
}

absl::Status FillFromSnapshot(Session& session, const TableState& table, ExportFile& file,
                              const Progress& progress) {
  Lease lease(session, Lease::Purpose::kExport);
  ES_RETURN_IF_ERROR(lease.TakeAtOneStep("nothing was exported"));
  // Refuses the rows of a restore that this client has not accepted, as any other read does.
  auto probe = session.NewRequest<v1::DescribeTableRequest>();
  *probe.mutable_table() = session.RefOf(table);
  ES_ASSIGN_OR_RETURN(Workspace* const host, session.context().WorkspaceOn(kHost));
  ES_RETURN_IF_ERROR(FirstError(session.transport().Ask<v1::TableInfo>(
      session.OptionsFor("Shard/DescribeTable", host), Requests(session.shard_count(), &probe))));

  v1::ExportRequest request;
  request.set_lease(lease.id());
  *request.mutable_table() = probe.table();
  const auto cuts = session.Broadcast<v1::ExportResponse>("Checkpoints/Export", request);
  ES_RETURN_IF_ERROR(FirstError(cuts));
  int64_t step = 0;
  int64_t keys = 0;
  for (const auto& cut : cuts) {
    step = std::max(step, cut->step());
    keys += cut->rows();
  }
  ES_ASSIGN_OR_RETURN(const TableDefinition definition, wire::Decode(cuts[0]->definition()));
  ES_RETURN_IF_ERROR(file.Begin(definition, step, keys));
  if (definition.keys) {
    ES_RETURN_IF_ERROR(Drain(session, request, v1::ExportRequest::IDS,
                             [&](const auto& piece) { return file.AddIds(IdsOf(piece)); }));
    const std::jthread renewer = KeepRenewing(session, request);
    ES_RETURN_IF_ERROR(file.SortIds());
  }
  return Drain(session, request, v1::ExportRequest::ROWS, [&](const v1::ExportResponse& piece) {
    const ConstMatrixView weights{piece.weights().data(), definition.dtype, piece.ids_size(),
                                  definition.dim};
    if (std::ssize(piece.weights()) != weights.bytes())
      return absl::InternalError("a shard did not send a row for each id");
    ES_RETURN_IF_ERROR(file.AddRows(IdsOf(piece), weights));
    Report(file, progress);
    return absl::OkStatus();
  });
}

// Release 0.1.0 has no snapshots, so other clients' updates may fall between the pieces.
absl::Status FillByReading(const TableState& table, ExportFile& file, const Progress& progress) {
  constexpr int64_t kPieceValues = int64_t{4} << 20;
  const TableDefinition& definition = table.definition();
  const Context& context = table.connection->context();
  const int64_t restores = context.restores();
  std::vector<int64_t> keys;
  if (definition.keys) {
    ES_ASSIGN_OR_RETURN(keys, ListIds(table));
  }
  ES_RETURN_IF_ERROR(file.Begin(definition, std::nullopt, std::ssize(keys)));
  ES_RETURN_IF_ERROR(file.AddIds(keys));
  ES_RETURN_IF_ERROR(file.SortIds());
  const int64_t step = kPieceValues / std::max<int64_t>(definition.dim, 4);
  std::vector<float> room(std::min(step, file.rows()) * definition.dim);
  for (int64_t first = 0; first < file.rows(); first += step) {
    ES_RETURN_IF_ERROR(context.CheckNotInterrupted());
    std::vector<int64_t> ids(std::min(step, file.rows() - first));
    std::iota(ids.begin(), ids.end(), first);
    if (definition.keys) std::copy_n(keys.begin() + first, ids.size(), ids.begin());
    const MatrixView weights{room.data(), definition.dtype, std::ssize(ids), definition.dim};
    ES_RETURN_IF_ERROR(Read(table, ids, {weights}));
    ES_RETURN_IF_ERROR(context.CheckNoRestoreSince(restores));
    ES_RETURN_IF_ERROR(file.AddRows(ids, weights));
    Report(file, progress);
  }
  return absl::OkStatus();
}

absl::StatusOr<Exported> Write(const std::string& table, const std::string& path,
                               const ExportOptions& options,
                               absl::FunctionRef<absl::Status(ExportFile&)> fill) {
  if (options.dtype > ExportType::kInt8)
    return absl::InvalidArgumentError("dtype is not an ExportType");
  if (absl::EndsWithIgnoreCase(path, ".parquet")) {
    return absl::InvalidArgumentError(
        path + ": only Python's export writes Parquet; this one writes safetensors");
  }
  ES_RETURN_IF_ERROR(WholeFile(path).Open());
  if (options.since != nullptr) ES_RETURN_IF_ERROR(options.since->state().Find(table).status());
  ExportFile file(path, options.dtype);
  ES_RETURN_IF_ERROR(fill(file));
  ES_RETURN_IF_ERROR(file.CheckComplete());
  if (options.since == nullptr) return file.Commit();

  const OpenedCheckpoint& since = options.since->state();
  const v1::TableDefinition& then = (*since.Find(table))->definition();
  if (then.dim() != file.table().dim || then.has_keys() != file.table().keys.has_value()) {
    return InTable(
        table, absl::InvalidArgumentError(absl::StrFormat(
                   "checkpoint '%s' has it with dim %d and %s, so no changes lead from there; "
                   "export all of it",
                   since.manifest.name(), then.dim(), then.has_keys() ? "a capacity" : "rows")));
  }
  ExportFile base(path, file.type());
  ES_RETURN_IF_ERROR(since.Fill(table, base, {.interrupted = options.interrupted}));
  return file.CommitChanges(base, options.interrupted);
}

}  // namespace

absl::StatusOr<Exported> Export(const TableState& table, const std::string& path,
                                const ExportOptions& options) {
  Connection& connection = *table.connection;
  ES_RETURN_IF_ERROR(connection.session()->CatchUp());
  return Write(table.definition().name, path, options, [&](ExportFile& file) {
    if (connection.session()->version() == 0) return FillByReading(table, file, options.progress);
    return WhileLeasesEnd([&]() -> absl::StatusOr<bool> {
             ES_ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, connection.Current());
             ES_RETURN_IF_ERROR(FillFromSnapshot(*session, table, file, options.progress));
             return true;
           })
        .status();
  });
}

absl::StatusOr<Exported> Export(const OpenedCheckpoint& checkpoint, const std::string& table,
                                const std::string& path, const ExportOptions& options) {
  return Write(table, path, options,
               [&](ExportFile& file) { return checkpoint.Fill(table, file, options); });
}

}  // namespace embedshard::client
