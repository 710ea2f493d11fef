#pragma once

#include <cstdint>
#include <memory>

#include "table/definition.h"

namespace embedshard::client {

class Connection;

// What a Table is a handle to.
struct TableState {
  std::shared_ptr<Connection> connection;
  TableDefinition definition;
  uint64_t instance = 0;
};

// True if the table takes memory as it is used.
inline bool MayGrow(const TableDefinition& table) { return table.keys || table.gpu_budget_bytes; }

}  // namespace embedshard::client
