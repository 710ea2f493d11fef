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
struct TableState;
}  // namespace client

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
  std::optional<View> accumulator;  // Row-wise Adagrad: 1 column. Adagrad: `dim` columns.
  std::optional<View> exp_avg;      // Adam: `dim` columns.
  std::optional<View> exp_avg_sq;   // Adam: `dim` columns.
};
using Rows = BasicRows<MatrixView>;
using ConstRows = BasicRows<ConstMatrixView>;

// Comes from a Fleet, and keeps its connections open. Cheap to copy; any thread may call it. Once
// the table is dropped its shards answer NOT_FOUND, even if another table has taken the name.
class Table {
 public:
  explicit Table(std::shared_ptr<const client::TableState> state) : state_(std::move(state)) {}

  // Its sharding is never kAuto.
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
  // whole or is not there. As with Read, other clients' updates may fall between its rows.
  absl::Status Export(const std::string& path, const Progress& progress = nullptr) const;
  // Stores the weights in a safetensors or .npy file, which is checked first. A keyed table needs
  // "ids" beside them. `tensor` names them, where a file has several matrices.
  absl::Status Import(const std::string& path, const std::string& tensor = "",
                      const Progress& progress = nullptr) const;

  const client::TableState& state() const { return *state_; }  // For the library itself.

 private:
  std::shared_ptr<const client::TableState> state_;
};

}  // namespace embedshard
