// A handle to one table of a fleet. Every view here is of memory that the caller owns, and is used
// only until the call returns. It is the host's, unless a Device says otherwise.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/pooling.h"
#include "kernels/views.h"
#include "table/definition.h"

namespace embedshard {

namespace client {
class TableState;
}  // namespace client

class SavedCheckpoint;

inline constexpr int kHost = -1;

// Where all the arrays of a call are. On a GPU, they are read and written after what is now queued
// on `stream`, a cudaStream_t, and are finished with when the call returns.
struct Device {
  int gpu = kHost;
  uintptr_t stream = 0;
};
// The same for gradients, each of which is where its feature's ids were. By GPU.
using Streams = std::map<int, uintptr_t>;

// Told now and then, on the calling thread, how many bytes are done and about how many there are.
using Progress = std::function<void(int64_t done, int64_t total)>;

// A list of ids, and how to pool their rows. Its output, and its gradient, has one row for each
// bag, or for each id with kNone, and the table's `dim` columns.
struct Input {
  IndexView ids;
  IndexView offsets;  // Bag b is ids[offsets[b] : offsets[b + 1]]. Empty with kNone.
  Pooling pooling = Pooling::kNone;
  std::span<const float> per_sample_weights;  // Empty, or with kSum a factor for each id.

  // Divides each row's gradient by the number of times that its id is in `ids`. Not with kMax.
  bool scale_grad_by_freq = false;

  // True fetches each distinct row once and pools here, and sends back one summed gradient a row;
  // Fleet::PerSampleWeightGradients needs that. False has the shards pool. Unset takes whichever
  // moves fewer bytes. kMax and scale_grad_by_freq always go by rows.
  std::optional<bool> by_rows;
};

// Rows and their optimizer state, one matrix row for each id, in any type and with any strides.
template <typename View>
struct BasicRows {
  std::optional<View> weights;      // `dim` columns.
  std::optional<View> accumulator;  // Row-wise Adagrad: 1 column. Adagrad, FTRL: `dim` columns.
  std::optional<View> exp_avg;      // Adam: `dim` columns.
  std::optional<View> exp_avg_sq;   // Adam: `dim` columns.
  std::optional<View> linear;       // FTRL: `dim` columns.
};
using Rows = BasicRows<MatrixView>;
using ConstRows = BasicRows<ConstMatrixView>;

// Of the weights in an export. kInt8 has `dim` bytes a row, then a float32 scale and offset.
enum class ExportType : uint8_t { kAsStored, kFloat32, kFloat16, kBFloat16, kInt8 };

struct ExportOptions {
  ExportType dtype = ExportType::kAsStored;
  // Writes only the rows that differ from this checkpoint's, with their "ids", and as "removed" the
  // ids that have gone.
  const SavedCheckpoint* since = nullptr;
  Progress progress;
  std::function<bool()> interrupted;  // As in FleetOptions, for the work on files.
};

struct Exported {
  std::optional<int64_t>
      step;  // Unset if a shard is of release 0.1.0, and so may have mixed steps.
  int64_t rows = 0;
  int64_t removed = 0;
};

struct ImportOptions {
  std::string tensor;            // Names the weights, where a file has several matrices.
  std::string ids_tensor;        // Names their ids.
  std::optional<IndexView> ids;  // In place of any in the file: the id of each of its rows.
  Progress progress;
};

// Quantiles of one number for each row.
struct Spread {
  double min = 0;
  double p10 = 0;
  double median = 0;
  double p90 = 0;
  double p99 = 0;
  double max = 0;
};

struct TableSummary {
  int64_t step = 0;
  int64_t rows = 0;     // In use.
  int64_t sampled = 0;  // How many of those the rest are of.
  Spread norms;
  // Of each row's mean accumulator, or for Adam its mean exp_avg_sq. SGD has none.
  std::optional<Spread> accumulators;
};

// Comes from a Fleet, and keeps its connections open. Cheap to copy; any thread may call it. Once
// the table is dropped its shards answer NOT_FOUND, even if another table has taken the name.
class Table {
 public:
  explicit Table(std::shared_ptr<const client::TableState> state) : state_(std::move(state)) {}

  // As of the last call to the shards; an alter leaves an earlier result as it was. Its sharding is
  // never kAuto.
  const TableDefinition& definition() const;
  const std::string& name() const { return definition().name; }

  // Fleet::Lookup and Fleet::Update for one feature.
  absl::Status Lookup(const Input& input, const MatrixView& output, Device device = {}) const;
  absl::Status Update(const Input& input, const ConstMatrixView& gradient,
                      std::optional<float> lr = std::nullopt, Device device = {}) const;

  // Fills the matrices that are given. Any size works: large reads go in pieces, between which
  // other clients' updates may fall.
  absl::Status Read(IndexView ids, const Rows& rows) const;

  // Stores the matrices that are given, rounded to nearest. The ids must be distinct. Bad input
  // changes nothing; any other failure may leave some rows written, and the call may be repeated.
  absl::Status Write(IndexView ids, const ConstRows& rows) const;

  // The ids that have rows in a keyed table, ascending.
  absl::StatusOr<std::vector<int64_t>> Ids() const;

  // Writes a safetensors file with the tensor "weight" and, for a keyed table, "ids". The file is
  // whole or is not there. It has the rows of one step, and training goes on meanwhile.
  absl::Status Export(const std::string& path, const Progress& progress = nullptr) const;
  absl::StatusOr<Exported> ExportWith(const std::string& path, const ExportOptions& options) const;
  // Stores the weights in a safetensors or .npy file, which is checked first. A keyed table needs
  // "ids" beside them. `tensor` names them, where a file has several matrices.
  absl::Status Import(const std::string& path, const std::string& tensor = "",
                      const Progress& progress = nullptr) const;
  absl::Status ImportWith(const std::string& path, const ImportOptions& options) const;

  // Changes the table on all shards or on none, between two steps, and keeps its rows. All clients
  // follow by themselves. An update's learning rate that was the optimizer's becomes the new one.
  absl::Status Alter(const Alteration& change) const;

  // From a sample of its rows. Holds no update up.
  absl::StatusOr<TableSummary> Inspect() const;

  const client::TableState& state() const { return *state_; }  // For the library itself.

 private:
  std::shared_ptr<const client::TableState> state_;
};

}  // namespace embedshard
