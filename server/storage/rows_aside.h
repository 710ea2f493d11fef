#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/task_queue.h"
#include "wire/payload.h"

namespace embedshard::server {

// Copies device memory that no queued work writes to host memory that is not pinned. It pins only a
// little, because pinning holds up every other call to the GPU's driver.
absl::Status Download(wire::Pools& pools, const void* from, void* to, int64_t bytes);

// The rows that a snapshot still needs and that have been changed since, on their way to its files.
//
// An update copies them into a crate on the device, which costs it little. Other threads empty the
// crates into host memory, within a budget, and the rows wait there until they are taken. None of
// that needs the device's queue, so its holder may wait for a crate. Any thread may call it.
class RowsAside {
 public:
  // Some rows of one table, laid out as RowBlock says.
  struct Piece {
    size_t table = 0;
    int64_t rows = 0;
    int64_t offset = 0;
    std::shared_ptr<const kernels::Buffer> memory;  // Once they are on the host.
  };
  struct Crate {
    std::byte* data = nullptr;
    int64_t room = 0;
    int64_t used = 0;
    std::vector<Piece> pieces;
  };
  enum class When : uint8_t {
    kIfCrowded,    // Only if over half of the budget is in use.
    kOnceCrowded,  // Waits for that, or for End.
    kAlways,       // Waits for the crates that have been sent.
  };

  static constexpr int64_t kLeastBudget = int64_t{256} << 10;

  // `table_bytes` is the most that could ever be set aside.
  static absl::StatusOr<std::shared_ptr<RowsAside>> Open(wire::Pools& pools, int64_t budget,
                                                         int64_t table_bytes);
  ~RowsAside() { End(absl::OkStatus()); }

  // Waits until a crate is free, or until End.
  void AwaitCrate();
  // The same, and takes it. Fails after End. Pass it to Send once the device has filled it.
  absl::StatusOr<Crate> Borrow();
  void Send(Crate crate);

  // Pieces of one table, the oldest first, with at most as many rows as `most` gives for it, or one
  // piece. Their memory counts until they are dropped, which must be before this is.
  std::vector<Piece> Take(When when, absl::FunctionRef<int64_t(size_t table)> most);

  // Ends every wait, now and later. The first failure stays as failure().
  void End(const absl::Status& status);
  bool ended() const;
  absl::Status failure() const;

 private:
  RowsAside(wire::Pools& pools, int64_t budget, int64_t crate_bytes, kernels::Buffer crates);
  absl::Status Unload(Crate& crate);
  // Waits for room in the budget. Null after End.
  absl::StatusOr<std::shared_ptr<const kernels::Buffer>> Allocate(int64_t bytes);
  void Credit(int64_t bytes);

  wire::Pools& pools_;
  const int64_t budget_;
  const int64_t crate_bytes_;
  const kernels::Buffer crates_;

  mutable Mutex mutex_;
  std::condition_variable changed_;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::byte*> free_ ABSL_GUARDED_BY(mutex_);
  int sent_ ABSL_GUARDED_BY(mutex_) = 0;  // And not yet unloaded.
  int64_t host_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t arrivals_ ABSL_GUARDED_BY(mutex_) = 0;
  // By table, each with the number of its crate.
  std::map<size_t, std::deque<std::pair<int64_t, Piece>>> waiting_ ABSL_GUARDED_BY(mutex_);
  TaskQueue unloaders_;  // Last, so that it stops first.
};

}  // namespace embedshard::server
