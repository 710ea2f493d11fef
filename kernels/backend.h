// The one interface to everything that touches rows, on the CPU or on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/batch.h"
#include "kernels/buffer.h"
#include "kernels/check.h"
#include "kernels/ferry.h"
#include "kernels/initializer.h"
#include "kernels/jagged.h"
#include "kernels/operations.h"
#include "kernels/region.h"
#include "kernels/routing.h"
#include "kernels/sharing.h"
#include "kernels/views.h"

namespace embedshard::kernels {

enum class Memory : uint8_t {
  kDevice,  // What kernels work on.
  // Host memory, pinned for a GPU. Copies of it are at full speed, and kernels can reach it too.
  kPinned,
};

struct MemoryUsage {
  int64_t total_bytes = 0;    // Of the device. For the CPU, of the host or its control group.
  int64_t free_bytes = 0;     // What could still be allocated there.
  int64_t scratch_bytes = 0;  // Held now by the back end and its plans.
};

// A batch's ids in sorted order. It belongs to the back end that made it, must not outlive it, and
// keeps its memory from one use to the next.
class Plan {
 public:
  virtual ~Plan() = default;
};

// A device and one queue of work on it. One thread at a time may call it, except where noted.
//
// A call may only enqueue its work, which runs in order. The spans are read before it returns, but
// the memory that they point to must stay valid until Wait. Scratch memory grows when a batch is
// larger than any before it; otherwise nothing here allocates, and a call waits for the device only
// if very many are queued.
//
// Input must have passed Check: the other kernels trust it. RESOURCE_EXHAUSTED means that nothing
// was changed. After INTERNAL the device's memory cannot be trusted.
//
// Sums are at least float32, in an order that depends only on the arguments' values and shapes. The
// same calls on the same kind of device give the same bits, whatever the strides, the alignment,
// the width of the ids or the number of threads.
class Backend {
 public:
  virtual ~Backend() = default;

  // Any thread may call these, as far as Screen, at any time.
  //
  // "cpu" or "cuda:N", and the hardware's name.
  virtual std::string device() const = 0;
  virtual std::string description() const = 0;
  virtual absl::StatusOr<MemoryUsage> Usage() const = 0;
  // RESOURCE_EXHAUSTED names the bytes wanted and the bytes free.
  virtual absl::StatusOr<Buffer> Allocate(size_t bytes, Memory memory) = 0;
  virtual std::unique_ptr<Region> NewRegion(Memory memory) = 0;
  // True where kernels work on host memory, so that callers can skip their copies.
  virtual bool is_host() const = 0;
  // Null unless it is a GPU.
  virtual Sharing* sharing() { return nullptr; }
  // As Copy, but beside the queue, of memory that no queued work writes. Returns when it is done.
  virtual absl::Status CopyNow(const void* from, void* to, size_t bytes) = 0;
  // Makes such copies without waiting for them, if the device can. It must not outlive this.
  virtual absl::StatusOr<std::unique_ptr<Ferry>> NewFerry();
  // Sets every bit of `alarm`, which makes a float of any type a NaN, if an element of a matrix is
  // not finite. A GPU only enqueues that, on `stream`, which is as for Follow.
  virtual absl::Status Screen(std::span<const ConstMatrixView> matrices, std::span<std::byte> alarm,
                              uintptr_t stream) = 0;

  // Copies between any two of host and device memory.
  virtual absl::Status Copy(const void* from, void* to, size_t bytes) = 0;

  // Makes later work wait for all that is now queued on `stream`, which is another library's
  // cudaStream_t on this device. Does not block. The CPU has no streams, and does nothing.
  virtual absl::Status Follow(uintptr_t stream) = 0;
  // The reverse: makes later work on `stream` wait for all that is now queued here.
  virtual absl::Status Lead(uintptr_t stream) = 0;

  // Blocks until all queued work is done.
  virtual absl::Status Wait() = 0;

  // For benchmarks: enqueues a timestamp. TakeIntervals waits for the last one, returns the seconds
  // between each and the next, and forgets them all.
  virtual absl::Status Mark() = 0;
  virtual absl::StatusOr<std::vector<double>> TakeIntervals() = 0;

  // Sets every weight, rounded to nearest, and the optimizer's state. Null state is skipped.
  virtual absl::Status InitializeSlots(std::span<const Initialization> lists) = 0;
  absl::Status Initialize(const TableView& table, const Initializer& init) {
    const Initialization all{table, init};
    return InitializeSlots({&all, 1});
  }

  // Gives a verdict on each check, and blocks as Wait does. Its arrays may hold any values,
  // but must not change meanwhile.
  virtual absl::StatusOr<std::vector<Verdict>> Check(std::span<const ArrayCheck> checks) = 0;
  // Likewise, but says only whether all is well. If so, it has filled one summary for each key.
  virtual absl::StatusOr<bool> CheckJagged(const JaggedCheck& check,
                                           std::span<KeySummary> summaries) = 0;

  // The copies of one call run in any order, so none may touch an element that another writes.
  virtual absl::Status CopyRows(std::span<const RowCopy> copies) = 0;
  virtual absl::Status CopyBlocks(std::span<const BlockCopy> copies) = 0;

  // Writes each feature's output, which has any type and row stride and a column stride of 1.
  // Padding is left out of bags, and an empty bag gives zeros. With kNone, padding gives its row.
  // With kMax, the first id of the bag wins a tie.
  virtual absl::Status Lookup(const Batch& batch, std::span<const MatrixView> outputs) = 0;

  // Sorts the batch's ids into `plan`. Needs no gradient and reads no row.
  virtual std::unique_ptr<Plan> NewPlan() = 0;
  virtual absl::Status MakePlan(const Batch& batch, Plan& plan) = 0;

  // Sums each row's gradients over all features and takes one optimizer step on every row that an
  // id names, except the padding row. 16-bit tables round stochastically. `batch` is the one that
  // was planned, with its arrays unchanged. There is one gradient for each feature, of any type and
  // strides, and one step for each table. A plan may be applied many times. A row keeps its weights
  // and state if the step would take any of them outside the finite range of its type.
  virtual absl::Status Apply(const Batch& batch, const Plan& plan,
                             std::span<const ConstMatrixView> gradients,
                             std::span<const TableStep> steps) = 0;

  // As Apply, but stores each row's summed gradient in `sums` and leaves the tables alone. There is
  // one matrix for each table, of its shape, with any type and row stride and a column stride of 1.
  // The padding row, and rows that no id names, are not written.
  virtual absl::Status SumGradients(const Batch& batch, const Plan& plan,
                                    std::span<const ConstMatrixView> gradients,
                                    std::span<const MatrixView> sums) = 0;

  // For each kSum feature whose entry in `results` is not null, writes the gradient of each id's
  // weight: the dot product of its row and its bag's gradient, or 0 for padding.
  virtual absl::Status IdWeightGradients(const Batch& batch,
                                         std::span<const ConstMatrixView> gradients,
                                         std::span<float* const> results) = 0;

  virtual absl::Status Deduplicate(std::span<const Deduplication> lists) = 0;
  // The same, then `meanwhile`, which may Copy and Run, and read all but `inverse` and
  // `frequencies`. Returns once that work is done. Those two are written in the time that the
  // caller takes to go on.
  virtual absl::Status DeduplicateAndWait(std::span<const Deduplication> lists,
                                          absl::FunctionRef<absl::Status()> meanwhile);
  virtual absl::Status Partition(std::span<const Partitioning> lists) = 0;

  // The operations of one call run in any order, so none may read what another writes.
  virtual absl::Status Run(std::span<const Operation> operations) = 0;
  // As Run, but they may overlap the other work that has been queued since the last Fork. Later
  // work follows both.
  virtual absl::Status Fork() { return absl::OkStatus(); }
  virtual absl::Status RunBeside(std::span<const Operation> operations) { return Run(operations); }
};

// Opens "cpu", "cuda:N", "cuda" (which is cuda:0) or "auto": cuda:0 if there is a GPU, and the CPU
// if there is none. A GPU that is named but missing, or present but unusable, is an error.
// `cpu_threads` of 0 means one for each core that the process may use.
absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(std::string_view device, int cpu_threads = 0);

// The host memory that could still be allocated, within the control group's limit.
int64_t FreeHostBytes();
int64_t TotalHostBytes();
// Some of that, which is not pinned.
absl::StatusOr<Buffer> AllocateOnHost(size_t bytes);

// The GPUs that this build can see: 0 without CUDA support, a driver or a card.
int GpuCount();

}  // namespace embedshard::kernels
