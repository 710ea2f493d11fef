// What plain updates and writers' parts have in common.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/routing/feature_messages.h"
#include "client/session/session.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {

// One number's parts, ready to send any number of times. They refer to none of the caller's memory.
struct Parts {
  struct ForShard {
    v1::PartRequest message;
    wire::Payload payload;  // Its size leaves out the ids that tickets stand for, which come last.
    int64_t full_size = 0;
  };

  std::vector<ForShard> shards;
  Workspace* workspace = nullptr;  // That the payloads are in, if there are any.
};

struct UpdateMessages {
  Parts parts;  // Each lists all of `tables`, with no lr or scale.
  TableList tables;
  std::string non_finite_table;  // Set if encoding failed on a NaN or an infinity.
  bool may_lack_room = false;    // A table could have to grow, and no lookup has seen to that.
};

// Checks the gradients, and gathers each shard's straight into its payload. `ranks` is how many
// parts make the update.
absl::Status EncodeUpdate(Session& session, std::span<const SavedFeature> features,
                          std::span<const ConstMatrixView> gradients, const Streams& streams,
                          int ranks, UpdateMessages& update);

// Sets the tables' learning rates and scales, by name.
void SetValues(const std::map<std::string, float>& lr, const std::map<std::string, float>& scale,
               v1::UpdateRequest& update);

}  // namespace embedshard::client
