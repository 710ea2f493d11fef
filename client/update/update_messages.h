// What plain updates and writers' parts have in common.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/routing/feature_messages.h"
#include "client/session/session.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {

struct UpdateMessages;

// One number's parts, ready to send any number of times. They refer to none of the caller's memory.
struct Parts {
  struct ForShard {
    v1::PartRequest message;
    wire::Payload payload;  // Its size leaves out the ids that tickets stand for, which come last.
    int64_t full_size = 0;
  };

  std::vector<ForShard> shards;
  std::shared_ptr<Session> session;  // Whose shards those are.
  Workspace* workspace = nullptr;    // That the payloads are in, if there are any.
  bool lent = false;                 // The one payload is the caller's memory after all.
  std::optional<uintptr_t> stream;   // If so, and it may be read in this stream's order.
  // Set for a packed update: makes its part one of separate features, with their ids.
  std::function<absl::Status(ForShard&)> unpack;
  // Set for an update: encodes it for the session that has followed a resize, with no lr or scale.
  std::function<absl::Status(Session&, UpdateMessages&)> encode_again;
  std::shared_ptr<Ride> ride;  // Whose rows the replies are to bring, if they can.
};

struct UpdateMessages {
  Parts parts;  // Each lists all of `tables`, with no lr or scale.
  std::shared_ptr<const TableList> tables =
      std::make_shared<TableList>();  // The same object for all updates of one packing.
  std::string non_finite_table;       // Set if encoding failed on a NaN or an infinity.
  bool may_lack_room = false;         // A table could have to grow, and no lookup has seen to that.
};

struct EncodeOptions {
  Streams streams;
  int ranks = 1;              // Whose parts make the update.
  bool known_finite = false;  // As in StepOptions.
  bool may_lend = false;      // The parts will have been answered before the caller's call returns.
  bool in_stream_order = false;  // As in StepOptions.
};

// Checks the gradients, and gathers each shard's straight into its payload.
absl::Status EncodeFeatures(Session& session, std::span<const SavedFeature> features,
                            std::span<const ConstMatrixView> gradients,
                            const EncodeOptions& options, UpdateMessages& update);

// Sets the tables' learning rates and scales, by name.
void SetValues(const std::map<std::string, float>& lr, const std::map<std::string, float>& scale,
               v1::UpdateRequest& update);
// The same with one value for each of the update's tables, in order.
void SetValues(std::span<const float> lr, std::span<const float> scale, v1::UpdateRequest& update);

}  // namespace embedshard::client
