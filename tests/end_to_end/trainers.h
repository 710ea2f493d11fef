// Ranks of a job, each with its own connections, and ways to run them side by side.
#pragma once

#include <future>
#include <string>
#include <utility>
#include <vector>

#include "embedshard/client/writer.h"
#include "tests/end_to_end/fixture.h"

namespace embedshard {

// A lookup's saved features, with a gradient for each. These end the test on a failure.
struct Backward {
  Backward& Add(const Fleet& fleet, const std::string& table, const Input& input, Floats gradient);
  std::vector<ConstMatrixView> gradients() const;

  std::vector<SavedFeature> features;
  std::vector<Floats> values;
  std::vector<int64_t> dims;
};

struct Trainer {
  // Every element of the ids' gradients is `gradient`.
  Backward Uniform(const Ids& ids, float gradient, const std::string& table = "t") const;

  absl::StatusOr<StepResult> Step(const Backward& part, const StepOptions& options = {}) const {
    return writer.Step(part.features, part.gradients(), options);
  }
  absl::StatusOr<StepResult> Stage(const Backward& part, const StepOptions& options = {}) const {
    return writer.Stage(part.features, part.gradients(), options);
  }

  int rank;
  Fleet fleet;
  Writer writer;
};

// Opens every rank of a new writer on tables that exist.
std::vector<Trainer> Launch(const LocalFleet& servers, WriterOptions options,
                            const std::vector<std::string>& tables = {"t"},
                            const FleetOptions& connection = {});

template <typename Work>
auto InBackground(Work work) {
  return std::async(std::launch::async, std::move(work));
}

// Runs work(trainer) for all of them at once.
template <typename Work>
void Together(const std::vector<Trainer>& trainers, Work work) {
  std::vector<std::future<void>> running;
  for (const Trainer& trainer : trainers) running.push_back(InBackground([&] { work(trainer); }));
  for (std::future<void>& rank : running) rank.get();
}

// Returns once the shards together hold this many unanswered parts.
void AwaitParts(const LocalFleet& servers, int count);

}  // namespace embedshard
