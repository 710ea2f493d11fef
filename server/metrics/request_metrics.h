#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "prometheus/counter.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "server/engine/op.h"
#include "server/metrics/failure_log.h"

namespace embedshard::server {

// The series of one RPC method, in a registry that must outlive it. Any thread may call it.
class RequestMetrics {
 public:
  RequestMetrics(prometheus::Registry& registry, std::string method, bool of_a_step);

  FailureLog& failures() { return failures_; }

  void Record(absl::StatusCode code, double seconds, int64_t received_bytes, int64_t sent_bytes);
  void RecordPhases(const Timing& timing);

 private:
  const std::string method_;
  FailureLog failures_;
  prometheus::Family<prometheus::Counter>& requests_;
  prometheus::Counter& succeeded_;
  prometheus::Counter& received_bytes_;
  prometheus::Counter& sent_bytes_;
  prometheus::Histogram& duration_;
  prometheus::Family<prometheus::Histogram>& phase_family_;
  std::once_flag adding_phases_;  // So that only the methods which have phases show them.
  std::vector<prometheus::Histogram*> phases_;
};

}  // namespace embedshard::server
