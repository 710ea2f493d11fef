#include "tests/benchmarks/measure.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <utility>
#include <vector>

#include "base/status_macros.h"

namespace embedshard::benchmarks {
namespace {

using kernels::Backend;
using kernels::Buffer;
using Call = std::function<absl::Status(int step)>;

constexpr int64_t kFlushBytes = int64_t{256} << 20;

// The median device time of `call`. Before each, `prepare` runs and then 256 MiB are written.
absl::StatusOr<double> MedianMicroseconds(Backend& backend, int repeats, const Call& call,
                                          const Call& prepare = nullptr) {
  ES_ASSIGN_OR_RETURN(const Buffer flush, backend.Allocate(kFlushBytes, kernels::Memory::kDevice));
  const MatrixView matrix{.data = flush.data(), .rows = kFlushBytes / 4 / 1024, .cols = 1024};
  std::vector<double> times;
  for (int repeat = 0; repeat < kSteps + repeats; ++repeat) {
    if (prepare) ES_RETURN_IF_ERROR(prepare(repeat % kSteps));
    ES_RETURN_IF_ERROR(backend.Initialize({.weights = matrix}, Initializer::Constant(1)));
    ES_RETURN_IF_ERROR(backend.Mark());
    ES_RETURN_IF_ERROR(call(repeat % kSteps));
    ES_RETURN_IF_ERROR(backend.Mark());
    ES_ASSIGN_OR_RETURN(const std::vector<double> seconds, backend.TakeIntervals());
    if (repeat >= kSteps) times.push_back(seconds.front() * 1e6);
  }
  std::ranges::sort(times);
  return (times[(repeats - 1) / 2] + times[repeats / 2]) / 2;
}

absl::StatusOr<double> WallMicroseconds(Backend& backend, int repeats, const Call& call) {
  std::chrono::duration<double, std::micro> elapsed{};
  for (int pass = 0; pass < 2; ++pass) {  // The first warms up.
    const auto start = std::chrono::steady_clock::now();
    for (int repeat = 0; repeat < repeats; ++repeat) ES_RETURN_IF_ERROR(call(repeat % kSteps));
    ES_RETURN_IF_ERROR(backend.Wait());
    elapsed = std::chrono::steady_clock::now() - start;
  }
  return elapsed.count() / repeats;
}

// The traffic of step 0's lookup and update, if each input is read and each output written once.
std::pair<double, double> LeastBytes(const Problem& problem) {
  int64_t lookup = 0;
  int64_t update = 0;
  for (size_t t = 0; t < problem.tables().size(); ++t) {
    const MatrixView& output = problem.outputs()[t];
    const std::vector<int64_t>& ids = problem.step(0).host_ids[t];
    std::vector<bool> seen(problem.tables()[t].weights.rows);
    int64_t unique = 0;
    for (const int64_t id : ids) {
      unique += seen[id] ? 0 : 1;
      seen[id] = true;
    }
    const int64_t row_bytes = output.cols * SizeOf(output.dtype);
    const int64_t both = 8 * std::ssize(ids) + (unique + output.rows) * row_bytes;
    lookup += both;
    update += both + unique * (row_bytes + 8);
  }
  return {static_cast<double>(lookup), static_cast<double>(update)};
}

}  // namespace

absl::StatusOr<double> MeasureCopyRate(Backend& backend) {
  const size_t bytes = backend.is_host() ? kFlushBytes : size_t{2} << 30;
  ES_ASSIGN_OR_RETURN(const Buffer from, backend.Allocate(bytes, kernels::Memory::kDevice));
  ES_ASSIGN_OR_RETURN(const Buffer to, backend.Allocate(bytes, kernels::Memory::kDevice));
  const MatrixView source{
      .data = from.data(), .rows = static_cast<int64_t>(bytes / 4 / 1024), .cols = 1024};
  ES_RETURN_IF_ERROR(backend.Initialize({.weights = source}, Initializer::Uniform(0, 1)));
  const auto copy = [&](int /*step*/) { return backend.Copy(from.data(), to.data(), bytes); };
  ES_ASSIGN_OR_RETURN(const double time, MedianMicroseconds(backend, 5, copy));
  return 2 * static_cast<double>(bytes) / time;
}

absl::StatusOr<Measurement> Measure(Problem& problem, int repeats, double copy_rate) {
  Backend& backend = problem.backend();
  const Call lookup = std::bind_front(&Problem::Lookup, &problem);
  const Call plan = std::bind_front(&Problem::Plan, &problem);
  const Call apply = std::bind_front(&Problem::Apply, &problem);
  const Call update = [&](int step) {
    ES_RETURN_IF_ERROR(plan(step));
    return apply(step);
  };
  const Call whole_step = [&](int step) {
    ES_RETURN_IF_ERROR(lookup(step));
    return update(step);
  };

  for (int step = 0; step < kSteps; ++step) {
    ES_RETURN_IF_ERROR(whole_step(step));
    ES_RETURN_IF_ERROR(backend.Wait());
  }
  ES_ASSIGN_OR_RETURN(const kernels::MemoryUsage warm, backend.Usage());

  Measurement result{.scratch_bytes = warm.scratch_bytes};
  ES_ASSIGN_OR_RETURN(result.lookup, MedianMicroseconds(backend, repeats, lookup));
  ES_ASSIGN_OR_RETURN(result.plan, MedianMicroseconds(backend, repeats, plan));
  ES_ASSIGN_OR_RETURN(result.apply, MedianMicroseconds(backend, repeats, apply, plan));
  ES_ASSIGN_OR_RETURN(result.update, MedianMicroseconds(backend, repeats, update));
  ES_ASSIGN_OR_RETURN(const kernels::MemoryUsage after, backend.Usage());
  if (after.scratch_bytes != warm.scratch_bytes) {
    return absl::InternalError("scratch memory changed from step to step");
  }
  ES_ASSIGN_OR_RETURN(result.step, WallMicroseconds(backend, repeats, whole_step));

  const auto [lookup_bytes, update_bytes] = LeastBytes(problem);
  result.lookup_floor = lookup_bytes / copy_rate;
  result.update_floor = update_bytes / copy_rate;
  return result;
}

}  // namespace embedshard::benchmarks
