#include "client/admin/summary.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/status_macros.h"
#include "client/admin/row_access.h"
#include "client/session/connection.h"
#include "embedshard/v1/shard.pb.h"
#include "kernels/rules/random.h"
#include "table/row_field.h"

namespace embedshard::client {
namespace {

// Few enough to leave a GPU cache warm. The 99th percentile then rests on 160 rows.
constexpr int64_t kSampledRows = 16384;
constexpr int64_t kValuesInAPiece = int64_t{1} << 20;
// A keyed partition's slots are in the order of admission, so they are read in this many places.
constexpr int64_t kWindows = 16;

// One from each of equal ranges.
std::vector<int64_t> SampleOf(int64_t rows) {
  const int64_t count = std::min(rows, kSampledRows);
  std::vector<int64_t> ids(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = i * rows / count;
    ids[i] = first + static_cast<int64_t>(kernels::Mix(i) % ((i + 1) * rows / count - first));
  }
  return ids;
}

absl::Status AddKeys(const Session& session, const TableState& table, int shard,
                     const v1::PartitionInfo& partition, int64_t all_rows,
                     std::vector<int64_t>& ids) {
  const int64_t windows = all_rows > kSampledRows ? kWindows : 1;
  const int64_t share = partition.rows() * std::min(all_rows, kSampledRows) / all_rows;
  v1::ListIdsRequest request;
  *request.mutable_table() = session.RefOf(table);
  request.mutable_table()->set_partition(partition.partition());
  request.set_limit(static_cast<int32_t>(std::max<int64_t>(share / windows, 1)));
  for (int64_t window = 0; window < windows; ++window) {
    request.set_cursor(window * partition.rows() / windows);
    ES_ASSIGN_OR_RETURN(const auto reply,
                        session.CallOne<v1::ListIdsResponse>(shard, "Shard/ListIds", request));
    ids.insert(ids.end(), reply.ids().begin(), reply.ids().end());
  }
  return absl::OkStatus();
}

// Sets the summary's step and rows, and returns distinct ids.
absl::StatusOr<std::vector<int64_t>> ChooseIds(Session& session, const TableState& table,
                                               TableSummary& summary) {
  auto request = session.NewRequest<v1::DescribeTableRequest>();
  *request.mutable_table() = session.RefOf(table);
  const auto infos = session.Broadcast<v1::TableInfo>("Shard/DescribeTable", request);
  ES_RETURN_IF_ERROR(FirstError(infos));
  summary = {.step = infos[0]->step(), .rows = table.definition().rows};
  if (!table.definition().keys) return SampleOf(summary.rows);

  for (const auto& info : infos) summary.rows += info->rows();
  std::vector<int64_t> ids;
  for (int shard = 0; shard < session.shard_count(); ++shard) {
    for (const v1::PartitionInfo& own : infos[shard]->partitions()) {
      if (own.rows() > 0)
        ES_RETURN_IF_ERROR(AddKeys(session, table, shard, own, summary.rows, ids));
    }
  }
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  return ids;
}

Spread SpreadOf(std::vector<double> values) {
  if (values.empty()) return {};
  std::ranges::sort(values);
  const auto at = [&](double share) {
    return values[std::lround(share * static_cast<double>(values.size() - 1))];
  };
  return {at(0), at(0.1), at(0.5), at(0.9), at(0.99), at(1)};
}

}  // namespace

absl::StatusOr<TableSummary> Summarize(const TableState& table) {
  ES_RETURN_IF_ERROR(table.connection->session()->CatchUp());
  TableSummary summary;
  const auto choose = [&](Session& session) { return ChooseIds(session, table, summary); };
  ES_ASSIGN_OR_RETURN(const std::vector<int64_t> ids, table.connection->Following(choose));
  summary.sampled = std::ssize(ids);

  const TableDefinition& definition = table.definition();
  const bool adam = ShapeOf(RowField::kExpAvgSq, definition).ok();
  const int64_t dim = definition.dim;
  const int64_t width = ShapeOf(adam ? RowField::kExpAvgSq : RowField::kAccumulator, definition)
                            .value_or(FieldShape())
                            .width;
  std::vector<double> norms;
  std::vector<double> means;
  for (int64_t first = 0; first < summary.sampled; first += kValuesInAPiece / dim) {
    const int64_t count = std::min(kValuesInAPiece / dim, summary.sampled - first);
    std::vector<float> weights(count * dim);
    std::vector<float> squares(count * width);
    Rows rows{MatrixView{weights.data(), DType::kFloat32, count, dim}};
    if (width > 0)
      (adam ? rows.exp_avg_sq : rows.accumulator) =
          MatrixView{squares.data(), DType::kFloat32, count, width};
    ES_RETURN_IF_ERROR(Read(table, IndexView(ids).Slice(first, count), rows));
    for (int64_t i = 0; i < count; ++i) {
      double sum = 0;
      for (const double weight : std::span(weights).subspan(i * dim, dim)) sum += weight * weight;
      norms.push_back(std::sqrt(sum));
      if (width == 0) continue;
      const std::span<const float> own = std::span(squares).subspan(i * width, width);
      means.push_back(std::accumulate(own.begin(), own.end(), 0.0) / static_cast<double>(width));
    }
  }
  summary.norms = SpreadOf(std::move(norms));
  if (width > 0) summary.accumulators = SpreadOf(std::move(means));
  return summary;
}

}  // namespace embedshard::client
