// Creates, finds and drops tables over all shards. Fleet's methods of these names say more.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/connection.h"
#include "embedshard/client/fleet.h"

namespace embedshard::client {

absl::StatusOr<Table> CreateTable(const std::shared_ptr<Connection>& connection,
                                  const TableDefinition& definition, int64_t step);
absl::StatusOr<Table> OpenTable(const std::shared_ptr<Connection>& connection,
                                const std::string& name);
absl::Status DropTable(Session& session, const std::string& name);
absl::StatusOr<std::vector<TableStatus>> ListTables(Session& session);

// For an optimizer that a table has just been given.
void WarnOfIdleDecay(const std::string& table, const Optimizer& optimizer);

}  // namespace embedshard::client
