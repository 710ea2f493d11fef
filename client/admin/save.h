// Leads all shards through a save. Fleet's methods of these names say more.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/session/connection.h"
#include "client/session/pipeline.h"
#include "embedshard/client/checkpoint.h"

namespace embedshard::client {

struct BegunSave {
  Pipeline::Handle task;
  std::shared_ptr<Checkpoint> checkpoint;  // Once that has succeeded.
};

absl::StatusOr<Checkpoint> Save(Connection& connection, const std::string& name,
                                const SaveOptions& options);
absl::StatusOr<BegunSave> BeginSave(Connection& connection, const std::string& name,
                                    const SaveOptions& options);
absl::Status AwaitSaves(Session& session);

}  // namespace embedshard::client
