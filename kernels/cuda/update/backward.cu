#include <vector>

#include "kernels/cuda/sums/run_sum.cuh"
#include "kernels/cuda/sums/store_sink.cuh"
#include "kernels/cuda/update/backward.h"
#include "kernels/cuda/update/gradient_source.cuh"
#include "kernels/cuda/update/update_sink.cuh"

namespace embedshard::kernels::cuda {
namespace {

FeatureGradient Describe(const Feature& feature, const TableView& table,
                         const SortedPlan::Feature& planned, const ConstMatrixView& gradient) {
  IdFactors factors(feature);
  factors.mean_counts = planned.mean_counts;
  return {.rows = static_cast<const char*>(gradient.data),
          .row_bytes = gradient.row_stride * SizeOf(gradient.dtype),
          .format = RowFormat::Of(gradient),
          .bags = Bags(feature, table),
          .factors = factors,
          .bag_of_position = planned.bag_of_position,
          .row_frequencies = feature.row_frequencies,
          .argmax = feature.pooling == Pooling::kMax ? feature.argmax : nullptr,
          .first_term = planned.first_term,
          .term_is_position = planned.term_is_position};
}

// Sums the gradients of each table t into sink_of(t).
template <typename... Paths, typename SinkOf>
absl::Status Backward(const Batch& batch, const SortedPlan& plan,
                      std::span<const ConstMatrixView> gradients, SinkOf sink_of, Queue& queue) {
  using Segment = RunSumSegment<GradientSource, decltype(sink_of(0))>;
  ES_ASSIGN_OR_RETURN(Draft<Segment> segments, queue.NewDraft<Segment>(plan.tables.size()));
  std::vector<FeatureGradient> features;
  for (size_t t = 0; t < plan.tables.size(); ++t) {
    const SortedPlan::Table& planned = plan.tables[t];
    if (planned.pairs == 0) continue;
    const TableView& table = batch.tables[t];
    const auto describe = [&](int32_t f) {
      return Describe(batch.features[f], table, plan.features[f], gradients[f]);
    };
    Segment& segment = segments.Add([&] {
      return Segment{.source = {.pairs = plan.pairs + planned.first_pair,
                                .first_feature = describe(planned.features[0]),
                                .map = table.map,
                                .feature_count = static_cast<uint32_t>(planned.features.size()),
                                .padding = static_cast<uint32_t>(table.padding_row)},
                     .sink = sink_of(t),
                     .terms = planned.pairs,
                     .dim = static_cast<uint32_t>(table.weights.cols)};
    });
    GradientSource& source = segment.source;
    source.format = source.first_feature.format;
    source.uniform = source.first_feature.argmax == nullptr;
    if (source.feature_count == 1) continue;
    features.clear();
    for (const int32_t f : planned.features) {
      const FeatureGradient& feature = features.emplace_back(describe(f));
      source.format.aligned &= feature.format.aligned;
      source.uniform &= feature.argmax == nullptr && feature.format.dtype == source.format.dtype &&
                        feature.format.col_stride == source.format.col_stride;
    }
    ES_ASSIGN_OR_RETURN(source.features, queue.Upload<FeatureGradient>(features));
  }
  return RunSum<Paths...>(segments, queue);
}

}  // namespace

absl::Status Apply(const Batch& batch, const SortedPlan& plan,
                   std::span<const ConstMatrixView> gradients, std::span<const TableStep> steps,
                   Queue& queue) {
  const auto sink_of = [&](size_t t) { return UpdateSink(batch.tables[t], steps[t]); };
  using enum DType;
  using Odd = PlainPath<kFloat32, kFloat32, kFewQuads, /*kAligned=*/false>;
  using WithState = PlainPath<kFloat32, kFloat32, kFewQuads, /*kAligned=*/true, /*kState=*/true>;
  return Backward<PlainPath<kFloat32, kFloat32>, PlainPath<kFloat32, kFloat32, kFewQuads>,
                  PlainPath<kFloat16, kFloat16>, PlainPath<kFloat32, kFloat16>,
                  PlainPath<kBFloat16, kBFloat16>, PlainPath<kFloat32, kBFloat16>, Odd, WithState,
                  GeneralPath<kFewQuads>, GeneralPath<kManyQuads>>(batch, plan, gradients, sink_of,
                                                                   queue);
}

absl::Status SumGradients(const Batch& batch, const SortedPlan& plan,
                          std::span<const ConstMatrixView> gradients,
                          std::span<const MatrixView> sums, Queue& queue) {
  const auto sink_of = [&](size_t t) {
    return StoreSink(sums[t], static_cast<uint32_t>(batch.tables[t].padding_row));
  };
  return Backward<PlainPath<DType::kFloat32, DType::kFloat32>, GeneralPath<kManyQuads>>(
      batch, plan, gradients, sink_of, queue);
}

}  // namespace embedshard::kernels::cuda
