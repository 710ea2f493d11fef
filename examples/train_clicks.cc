// Trains a factorization machine on a running fleet, and prints its scores on held-out rows.
#include <algorithm>
#include <cstdint>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "embedshard/client.h"
#include "examples/criteo_reader.h"
#include "examples/factorization_machine.h"
#include "examples/generated_clicks.h"
#include "examples/training.h"

using embedshard::examples::ModelOptions;
using embedshard::examples::TrainingOptions;

ABSL_FLAG(std::string, addresses, "", "Each shard's host:port. Default: $EMBEDSHARD_ADDRESSES.");
ABSL_FLAG(absl::Duration, retry_timeout, absl::FromChrono(embedshard::FleetOptions().retry_timeout),
          "How long to wait for a shard that has gone to come back.");
ABSL_FLAG(uint32_t, generated_rows, 200'000, "How many clicks to make up when given no file.");
ABSL_FLAG(std::string, name, ModelOptions().name,
          "The model's tables are NAME_features and NAME_bias. If they exist, training goes on.");
ABSL_FLAG(int64_t, rows, ModelOptions().rows, "Rows that the fields' values are hashed into.");
ABSL_FLAG(int64_t, dim, ModelOptions().dim, "Values in a row: one weight, then the factors.");
ABSL_FLAG(float, lr, ModelOptions().lr, "Row-wise Adagrad's learning rate.");
ABSL_FLAG(uint64_t, seed, ModelOptions().seed, "Chooses the initial values.");
ABSL_FLAG(int, batch_size, TrainingOptions().batch_size, "Clicks in a step.");
ABSL_FLAG(int, epochs, TrainingOptions().epochs, "Passes over the training rows.");

namespace embedshard::examples {
namespace {

absl::StatusOr<std::vector<Click>> LoadClicks(std::span<char* const> paths) {
  if (paths.empty()) return GenerateClicks(absl::GetFlag(FLAGS_generated_rows));
  if (paths.size() == 1) return ReadCriteo(paths[0]);
  return absl::InvalidArgumentError(absl::StrFormat(
      "got %d files; want one. To train on several, cat them to standard input", paths.size()));
}

absl::Status Run(std::span<char* const> paths) {
  const FleetOptions options{
      .addresses = absl::GetFlag(FLAGS_addresses),
      .retry_timeout = absl::ToChronoMilliseconds(absl::GetFlag(FLAGS_retry_timeout))};
  ES_ASSIGN_OR_RETURN(const Fleet fleet, Fleet::Connect(options));
  ES_ASSIGN_OR_RETURN(const std::vector<Click> clicks, LoadClicks(paths));
  std::cout << absl::StrFormat("%s %d rows, %d of them clicked",
                               paths.empty() ? "generated" : "read", clicks.size(),
                               std::ranges::count(clicks, true, &Click::clicked))
            << std::endl;

  const ModelOptions model_options = {.name = absl::GetFlag(FLAGS_name),
                                      .rows = absl::GetFlag(FLAGS_rows),
                                      .dim = absl::GetFlag(FLAGS_dim),
                                      .lr = absl::GetFlag(FLAGS_lr),
                                      .seed = absl::GetFlag(FLAGS_seed)};
  const TrainingOptions training_options = {.batch_size = absl::GetFlag(FLAGS_batch_size),
                                            .epochs = absl::GetFlag(FLAGS_epochs)};
  ES_ASSIGN_OR_RETURN(auto model, FactorizationMachine::Create(fleet, model_options));
  ES_ASSIGN_OR_RETURN(const HeldOutScores scores,
                      TrainAndScore(model, clicks, training_options, std::cout));
  const std::string auc =
      scores.auc ? absl::StrFormat("%.4f", *scores.auc) : "undefined (all have one label)";
  std::cout << absl::StrFormat("held-out AUC %s, log loss %.4f, on the last %d rows\n", auc,
                               scores.log_loss, scores.rows);
  return absl::OkStatus();
}

}  // namespace
}  // namespace embedshard::examples

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "trains a factorization machine on a fleet.\n\n"
      "Usage: train_clicks [FLAG]... [FILE]\n"
      "FILE is in Criteo's format, plain or gzipped, or - for standard input. Without it, clicks "
      "are generated.");
  absl::SetFlagsUsageConfig(
      {.contains_help_flags = [](auto file) { return absl::EndsWith(file, "train_clicks.cc"); }});
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);  // It slows every lock.
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  const absl::Status status = embedshard::examples::Run(std::span(arguments).subspan(1));
  if (!status.ok()) std::cerr << "train_clicks: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
