#pragma once

#include <cstdint>
#include <memory>

#include "table/definition.h"
#include "table/layout.h"

namespace embedshard::client {

class Session;

// What a Table is a handle to.
struct TableState {
  std::shared_ptr<Session> session;
  TableDefinition definition;
  uint64_t instance = 0;
  TableLayout layout;
  int shard_count = 1;
};

// True if the table takes memory as it is used.
inline bool MayGrow(const TableDefinition& table) { return table.keys || table.gpu_budget_bytes; }

}  // namespace embedshard::client
