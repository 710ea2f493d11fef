#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/engine/op.h"
#include "server/engine/shard.h"
#include "server/writers/part.h"

namespace embedshard::server {

// All the parts of one update, which can then be carried out without any lock.
struct ReadyUpdate {
  std::vector<Part> parts;  // In the order of their ranks. None is kFail.
  // What the previous update left staged, and then what this one does.
  std::optional<UpdateOp> staged;
  Holding holding = Holding::kNone;  // Of that.
  std::vector<RowsOp> writes;        // Has some if that, which is then empty, stands for a write.

  Outcome outcome;  // If its error is UNAVAILABLE, nothing is decided: the parts must come again.
  std::optional<std::vector<Part::Revision>> commit;  // Set if it has applied what was held.
  bool ends_step = true;  // False if it was to be staged, whether or not it has been.
  std::vector<std::shared_ptr<TablePartition>> changed;  // The tables that it stepped or wrote.
};

// Decides what the parts ask for, does it, and frees them. Waits for the device. Whether the parts
// agree depends only on what every shard is sent, so all shards decide alike.
void CarryOut(ReadyUpdate& update, Shard& shard);

}  // namespace embedshard::server
