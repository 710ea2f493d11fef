// A small training job on every kind of table, whose gradients depend on the rows that it reads.
// Failures throw, ending the test.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "embedshard/client/writer.h"
#include "tests/end_to_end/fixture.h"
#include "tests/harness/scratch.h"

namespace embedshard {

using harness::Scratch;

std::string ReadFile(const std::string& path);
void WriteFile(const std::string& path, const std::string& bytes);

// For a client that waits for shards to restart.
FleetOptions Patient();
// Stops a shard with SIGTERM, and starts it again.
void RestartCleanly(LocalFleet& servers, int shard);

void CreateTables(const Fleet& fleet, Sharding sharding = Sharding::kRows);

class Job {
 public:
  // Trains all of the fleet's tables.
  explicit Job(const Fleet& fleet, uint64_t id = NewWriterId(), int rank = 0, int world_size = 1);

  // Takes the steps from `first` until before `end`. Every third is staged, then committed.
  void Train(int first, int end) const;

 private:
  Fleet fleet_;
  WriterOptions options_;
  Writer writer_;
};

// The bytes of each table's step, ids, weights and optimizer state, by name.
using Snapshot = std::map<std::string, std::string>;

Snapshot SnapshotOf(const Fleet& fleet);
testing::AssertionResult Same(const Snapshot& got, const Snapshot& want);

}  // namespace embedshard
