// Times lookup and update through the Backend interface, and checks their results.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/backend.h"
#include "tests/benchmarks/measure.h"
#include "tests/benchmarks/problem.h"
#include "tests/benchmarks/verify.h"
#include "tests/benchmarks/workloads.h"

ABSL_FLAG(std::string, device, "auto", "auto, cpu or cuda:N.");
ABSL_FLAG(int, threads, 0, "Threads of the CPU back end; 0 is one for each core.");
ABSL_FLAG(std::vector<std::string>, workloads, {}, "Which to run, by name; all by default.");
ABSL_FLAG(int, repeats, 32, "Timed calls for each median. 0 times nothing, for a profiler.");
ABSL_FLAG(uint64_t, seed, 0, "Draws other ids from the same distributions.");
ABSL_FLAG(double, batch_scale, 1, "Multiplies every workload's batch size.");
ABSL_FLAG(bool, verify, true, "Compare one step's results with a float64 reference.");
ABSL_FLAG(std::string, json, "", "Also write the figures to this file.");

namespace embedshard::benchmarks {
namespace {

absl::StatusOr<std::vector<Workload>> ChooseWorkloads(const std::vector<std::string>& names) {
  std::vector<Workload> all = AllWorkloads();
  const double scale = absl::GetFlag(FLAGS_batch_scale);
  if (!(scale > 0 && scale <= 100)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got --batch_scale=%g, want above 0 and at most 100", scale));
  }
  for (Workload& workload : all) {
    workload.seed = absl::GetFlag(FLAGS_seed);
    workload.batch = std::llround(std::ceil(static_cast<double>(workload.batch) * scale));
    if (scale != 1) workload.peers.reset();
  }
  if (names.empty()) return all;
  std::vector<Workload> chosen;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(all, name, &Workload::name);
    if (found == all.end()) {
      std::string known;
      for (const Workload& workload : all) known += " " + workload.name;
      return absl::InvalidArgumentError(
          absl::StrFormat("got workload '%s', want one of:%s", name, known));
    }
    chosen.push_back(*found);
  }
  return chosen;
}

absl::StatusOr<std::unique_ptr<kernels::Backend>> Open() {
  return kernels::OpenBackend(absl::GetFlag(FLAGS_device), absl::GetFlag(FLAGS_threads));
}

// Prints a line for each workload and, on the card that the peers were timed on, speed-ups.
class Report {
 public:
  Report(const kernels::Backend& backend, double copy_rate)
      : compare_(absl::StrContains(backend.description(), "H100 80GB HBM3")) {
    json_["device"] = backend.description();
    json_["copy_gb_per_s"] = copy_rate / 1e3;
    absl::PrintF("%s (%s) copies %.0f GB/s. Times are in microseconds.\n", backend.device(),
                 backend.description(), copy_rate / 1e3);
    absl::PrintF("%-13s%8s%8s%8s%8s%8s%8s%8s%11s%8s%s\n", "workload", "lookup", "floor", "plan",
                 "apply", "update", "floor", "step", "scratch MB", "error",
                 compare_ ? "  speed-up: lookup update apply" : "");
  }

  void Add(const Workload& workload, const Measurement& m, double error) {
    const double scratch_mb = static_cast<double>(m.scratch_bytes) / 1e6;
    nlohmann::ordered_json& entry = json_["workloads"][workload.name];
    entry = {{"lookup_us", m.lookup}, {"lookup_floor_us", m.lookup_floor},
             {"plan_us", m.plan},     {"apply_us", m.apply},
             {"update_us", m.update}, {"update_floor_us", m.update_floor},
             {"step_us", m.step},     {"scratch_mb", scratch_mb},
             {"error", error}};
    absl::PrintF("%-13s%8.1f%8.1f%8.1f%8.1f%8.1f%8.1f%8.1f%11.1f%8.0e", workload.name, m.lookup,
                 m.lookup_floor, m.plan, m.apply, m.update, m.update_floor, m.step, scratch_mb,
                 error);
    if (compare_ && workload.peers) {
      const PeerFigures& peers = *workload.peers;
      entry["best_peer_lookup_us"] = peers.best_lookup_us;
      entry["fbgemm_update_us"] = peers.fbgemm_update_us;
      entry["fbgemm_scratch_mb"] = peers.fbgemm_scratch_mb;
      const std::array ratios{peers.best_lookup_us / m.lookup, peers.fbgemm_update_us / m.update,
                              peers.fbgemm_update_us / m.apply};
      absl::PrintF("%18.2f%7.2f%6.2f", ratios[0], ratios[1], ratios[2]);
      for (size_t i = 0; i < ratios.size(); ++i) products_[i] *= ratios[i];
      ++compared_;
    }
    absl::PrintF("\n");
    std::fflush(stdout);
  }

  absl::Status Finish(const std::string& json_path) const {
    if (compared_ != 0) {
      const auto mean = [&](int i) { return std::pow(products_[i], 1.0 / compared_); };
      absl::PrintF("%-88s%18.2f%7.2f%6.2f\n", "geometric mean", mean(0), mean(1), mean(2));
    }
    if (!json_path.empty() && !(std::ofstream(json_path) << json_.dump(1) << std::endl)) {
      return absl::UnavailableError("could not write " + json_path);
    }
    return absl::OkStatus();
  }

 private:
  bool compare_;
  nlohmann::ordered_json json_;
  std::array<double, 3> products_{1, 1, 1};
  int compared_ = 0;
};

absl::Status RunOne(const Workload& workload, double copy_rate, Report& report) {
  // A back end of its own, so that the scratch memory is this workload's alone.
  ES_ASSIGN_OR_RETURN(const auto backend, Open());
  ES_ASSIGN_OR_RETURN(const auto problem, Problem::Create(workload, *backend));
  double error = NAN;
  if (absl::GetFlag(FLAGS_verify)) {
    ES_ASSIGN_OR_RETURN(const Errors errors, Verify(*problem));
    error = std::max({errors.output, errors.weights, errors.accumulator});
  }
  const int repeats = absl::GetFlag(FLAGS_repeats);
  if (repeats <= 0) {
    ES_RETURN_IF_ERROR(problem->Lookup(0));
    ES_RETURN_IF_ERROR(problem->Plan(0));
    ES_RETURN_IF_ERROR(problem->Apply(0));
    return backend->Wait();
  }
  ES_ASSIGN_OR_RETURN(const Measurement measurement, Measure(*problem, repeats, copy_rate));
  report.Add(workload, measurement, error);
  return absl::OkStatus();
}

absl::Status Run() {
  ES_ASSIGN_OR_RETURN(const auto workloads, ChooseWorkloads(absl::GetFlag(FLAGS_workloads)));
  ES_ASSIGN_OR_RETURN(const auto backend, Open());
  ES_ASSIGN_OR_RETURN(const double copy_rate, MeasureCopyRate(*backend));
  Report report(*backend, copy_rate);
  for (const Workload& workload : workloads) {
    const absl::Status status = RunOne(workload, copy_rate, report);
    if (!status.ok())
      return {status.code(), absl::StrFormat("%s: %s", workload.name, status.message())};
  }
  return report.Finish(absl::GetFlag(FLAGS_json));
}

}  // namespace
}  // namespace embedshard::benchmarks

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("times lookup and update, and checks their results");
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = embedshard::benchmarks::Run();
  if (!status.ok()) std::cerr << "kernel_benchmark: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
