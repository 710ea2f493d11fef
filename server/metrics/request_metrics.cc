#include "server/metrics/request_metrics.h"

#include <utility>

namespace embedshard::server {
namespace {

// From a small kernel to a long wait for other ranks.
const prometheus::Histogram::BucketBoundaries& Buckets() {
  static const auto* const kSeconds = new prometheus::Histogram::BucketBoundaries{
      10e-6, 25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 5e-3, 10e-3, 25e-3, 50e-3,
      0.1,   0.25,  0.5,   1,      2.5,    5,      10,   30,     60,   120,   300,   600};
  return *kSeconds;
}

// A registry returns the family that it already has under a name.
auto& Counters(prometheus::Registry& registry, const char* name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

auto& Histograms(prometheus::Registry& registry, const char* name, const char* help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
}

}  // namespace

RequestMetrics::RequestMetrics(prometheus::Registry& registry, std::string method, bool of_a_step)
    : method_(std::move(method)),
      failures_(method_, of_a_step),
      requests_(Counters(registry, "embedshard_requests_total", "Requests answered.")),
      succeeded_(requests_.Add({{"method", method_}, {"code", "OK"}})),
      received_bytes_(Counters(registry, "embedshard_received_bytes_total", "Size of requests.")
                          .Add({{"method", method_}})),
      sent_bytes_(Counters(registry, "embedshard_sent_bytes_total", "Size of replies.")
                      .Add({{"method", method_}})),
      duration_(Histograms(registry, "embedshard_request_duration_seconds",
                           "Time from a request's arrival to its reply being ready.")
                    .Add({{"method", method_}}, Buckets())),
      phase_family_(Histograms(
          registry, "embedshard_request_stage_duration_seconds",
          "Time that a successful request spent queued, copying, validating or in kernels.")) {
  // rate() misses the first counts of a series that begins with them, so these begin at 0.
  const auto declare = [&](std::initializer_list<absl::StatusCode> codes) {
    for (const absl::StatusCode code : codes) {
      requests_.Add({{"method", method_}, {"code", absl::StatusCodeToString(code)}});
    }
  };
  using enum absl::StatusCode;
  declare({kUnauthenticated, kPermissionDenied});
  if (!of_a_step) return;
  declare({kInvalidArgument, kNotFound, kFailedPrecondition, kResourceExhausted, kUnavailable,
           kDataLoss, kDeadlineExceeded, kAborted});
}

void RequestMetrics::Record(absl::StatusCode code, double seconds, int64_t received_bytes,
                            int64_t sent_bytes) {
  if (code == absl::StatusCode::kOk) {
    succeeded_.Increment();
  } else {
    requests_.Add({{"method", method_}, {"code", absl::StatusCodeToString(code)}}).Increment();
  }
  received_bytes_.Increment(static_cast<double>(received_bytes));
  sent_bytes_.Increment(static_cast<double>(sent_bytes));
  duration_.Observe(seconds);
}

void RequestMetrics::RecordPhases(const Timing& timing) {
  std::call_once(adding_phases_, [&] {
    for (const char* stage : {"queue", "copy", "check", "kernel"}) {
      phases_.push_back(&phase_family_.Add({{"method", method_}, {"stage", stage}}, Buckets()));
    }
  });
  auto stage = phases_.begin();
  for (const double seconds : {timing.queue, timing.copy, timing.check, timing.kernel}) {
    (*stage++)->Observe(seconds);
  }
}

}  // namespace embedshard::server
