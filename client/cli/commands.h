// The commands of `embedshard`. Each prints its result to standard output.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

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
// No `tables` means all.
absl::Status Restore(const Fleet& fleet, const std::string& name,
                     const std::vector<std::string>& tables);
absl::Status Verify(const Fleet& fleet, const std::string& name);

// A table's settings as they were typed, by name.
using Settings = std::map<std::string, std::string>;

absl::Status Alter(const Fleet& fleet, const std::string& table, const Settings& settings);
// `ids` has commas between them.
absl::Status Inspect(const Fleet& fleet, const std::string& table, const std::string& ids);

struct ExportFlags {
  std::string dtype;
  std::string checkpoint_dir;
  std::string checkpoint;  // Without one, the rows are the fleet's.
  std::string since;
};

absl::Status Export(const FleetOptions& fleet, const std::string& table, const std::string& path,
                    const ExportFlags& flags);

struct ImportFlags {
  std::string tensor;
  std::string ids;
  // For a table that does not exist yet, which is otherwise an error.
  std::string optimizer;
  float lr = 0;
  std::string capacity;
};
absl::Status Import(const Fleet& fleet, const std::string& table, const std::string& path,
                    const ImportFlags& flags);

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
