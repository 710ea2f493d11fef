// The commands of `embedshard`. Each prints its result to standard output.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "embedshard/client/fleet.h"

namespace embedshard::cli {

// One line for each address. Fails, after printing, unless they are a whole and healthy fleet.
absl::Status PrintStatus(const FleetOptions& options, bool json);
absl::Status PrintTables(const Fleet& fleet);
absl::Status PrintCheckpoints(const Fleet& fleet);
absl::Status PrintLayout(const Fleet& fleet);
absl::Status Resize(const Fleet& fleet, ResizeOptions options);
absl::Status Switchover(const Fleet& fleet, const std::string& shard);

absl::Status Save(const Fleet& fleet, const std::string& name, SaveOptions options);
// Saves as NAME-TIME, by default auto-TIME, unless the fleet has no tables.
absl::Status SaveOnSchedule(const Fleet& fleet, const std::string& name,
                            const SaveOptions& options);
// Does that after each period, until a signal. Prints failures and goes on.
absl::Status SaveEvery(const FleetOptions& fleet, const std::string& name,
                       const SaveOptions& options, absl::Duration period);
absl::Status Restore(const Fleet& fleet, const std::string& name);
absl::Status Verify(const Fleet& fleet, const std::string& name);

absl::Status Export(const Fleet& fleet, const std::string& table, const std::string& path);

struct ImportOptions {
  std::string tensor;
  // For a table that does not exist yet, which is otherwise an error.
  std::string optimizer;
  float lr = 0;
};
absl::Status Import(const Fleet& fleet, const std::string& table, const std::string& path,
                    const ImportOptions& options);

struct BenchOptions {
  int64_t tables = 0;
  int64_t rows = 0;
  int64_t dim = 0;
  int64_t batch = 0;
  int64_t bag = 0;
  int64_t steps = 0;
};
// Times steps on tables of its own, which it drops afterwards.
absl::Status Bench(const Fleet& fleet, const BenchOptions& options);

}  // namespace embedshard::cli
