#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/jobs.h"
#include "server/part.h"
#include "server/shard.h"

namespace embedshard::server {

// All the parts of one update, which can then be carried out without any lock.
struct Ballot {
  std::vector<Part> parts;  // In the order of their ranks. None is kFail.
  // What the previous update left staged, and then what this one does.
  std::optional<UpdateJob> staged;

  Outcome outcome;  // If its error is UNAVAILABLE, nothing is decided: the parts must come again.
  bool ends_step = true;  // False if it was to be staged, whether or not it has been.
  std::vector<std::shared_ptr<Table>> changed;  // The tables that it stepped or wrote.
};

// Decides what the parts ask for, does it, and frees them. Waits for the device. Whether the parts
// agree depends only on what every shard is sent, so all shards decide alike.
void CarryOut(Ballot& ballot, Shard& shard);

}  // namespace embedshard::server
