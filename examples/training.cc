#include "examples/training.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "absl/strings/str_format.h"
#include "examples/scores.h"

namespace embedshard::examples {
namespace {

constexpr size_t kReports = 10;

template <typename T>
std::span<T> Slice(std::span<T> values, size_t start, size_t size) {
  return values.subspan(start, std::min(size, values.size() - start));
}

absl::Status TrainEpoch(FactorizationMachine& model, std::span<const Click> clicks,
                        size_t batch_size, int epoch, std::ostream& progress) {
  const size_t rows_per_report = (clicks.size() / (kReports * batch_size) + 1) * batch_size;
  std::vector<float> logits(std::min(rows_per_report, clicks.size()));
  for (size_t done = 0; done < clicks.size();) {
    const std::span<const Click> part = Slice(clicks, done, rows_per_report);
    const auto began = std::chrono::steady_clock::now();
    for (size_t i = 0; i < part.size(); i += batch_size) {
      ES_RETURN_IF_ERROR(
          model.Train(Slice(part, i, batch_size), Slice(std::span(logits), i, batch_size)));
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
    done += part.size();
    progress << absl::StrFormat("epoch %d [%-20s] %3d%%  loss %.4f  %7.0f rows/s", epoch,
                                std::string(20 * done / clicks.size(), '#'),
                                100 * done / clicks.size(), LogLoss(part, logits),
                                part.size() / seconds.count())
             << std::endl;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<HeldOutScores> TrainAndScore(FactorizationMachine& model,
                                            std::span<const Click> clicks,
                                            const TrainingOptions& options,
                                            std::ostream& progress) {
  if (options.batch_size < 1 || options.epochs < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got a batch size of %d and %d epochs; want at least 1 and 0",
                        options.batch_size, options.epochs));
  }
  if (clicks.size() < 2) {
    return absl::InvalidArgumentError("want at least 2 rows: one to train on and one to hold out");
  }
  const auto batch_size = static_cast<size_t>(options.batch_size);
  const std::span<const Click> training = clicks.first(clicks.size() * 4 / 5);
  for (int epoch = 1; epoch <= options.epochs; ++epoch) {
    ES_RETURN_IF_ERROR(TrainEpoch(model, training, batch_size, epoch, progress));
  }

  const std::span<const Click> held_out = clicks.subspan(training.size());
  std::vector<float> logits(held_out.size());
  for (size_t i = 0; i < held_out.size(); i += batch_size) {
    ES_RETURN_IF_ERROR(
        model.Predict(Slice(held_out, i, batch_size), Slice(std::span(logits), i, batch_size)));
  }
  return HeldOutScores{held_out.size(), LogLoss(held_out, logits), Auc(held_out, logits)};
}

}  // namespace embedshard::examples
