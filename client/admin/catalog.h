// Creates, finds and drops tables over all shards. Fleet's methods of these names say more.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/client/fleet.h"

namespace embedshard::client {

absl::StatusOr<Table> CreateTable(const std::shared_ptr<Session>& session,
                                  const TableDefinition& definition, int64_t step);
absl::StatusOr<Table> OpenTable(const std::shared_ptr<Session>& session, const std::string& name);
absl::Status DropTable(Session& session, const std::string& name);
absl::StatusOr<std::vector<TableStatus>> ListTables(Session& session);

}  // namespace embedshard::client
