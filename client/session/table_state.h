#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "base/mutex.h"
#include "table/definition.h"

namespace embedshard::client {

class Connection;

// What a Table is a handle to. Any thread may call it.
class TableState {
 public:
  // `lr` takes the place of the optimizer's in this handle, until that is altered.
  TableState(std::shared_ptr<Connection> owner, const TableDefinition& definition, uint64_t name,
             std::optional<float> lr = std::nullopt);

  // The reference stays good, and as it is, after the table has been altered.
  const TableDefinition& definition() const { return *latest_.load(std::memory_order_acquire); }

  // `version` is the layout's, as of which the fleet has this. Returns whether it is news.
  bool Redefine(const TableDefinition& definition, int64_t version);
  // What becomes of an update's learning rate that was chosen at an earlier version.
  float RateSince(int64_t version, float lr) const;

  const std::shared_ptr<Connection> connection;
  const uint64_t instance;

 private:
  struct Edition {
    int64_t since;
    TableDefinition own;
    float fleet_lr;
  };

  mutable Mutex mutex_;
  std::deque<Edition> editions_ ABSL_GUARDED_BY(mutex_);
  std::atomic<const TableDefinition*> latest_;
};

// True if the table takes memory as it is used.
inline bool MayGrow(const TableDefinition& table) { return table.keys || table.gpu_budget_bytes; }

}  // namespace embedshard::client
