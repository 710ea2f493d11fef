// The commands that move rows to and from files.

#include <cstdio>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/size_text.h"
#include "base/status_macros.h"
#include "client/cli/commands.h"
#include "client/cli/signals.h"
#include "client/cli/text.h"
#include "client/files/import.h"
#include "embedshard/client/saved_checkpoint.h"
#include "table/optimizers.h"

namespace embedshard::cli {
namespace {

std::string WithTime(const std::string& name) {
  return absl::StrCat(name.empty() ? "auto" : name, "-",
                      absl::FormatTime("%Y%m%d%H%M%S", absl::Now(), absl::UTCTimeZone()));
}

absl::StatusOr<ExportType> ExportTypeNamed(const std::string& name) {
  using enum ExportType;
  const std::map<std::string, ExportType> types = {{"", kAsStored},
                                                   {"float32", kFloat32},
                                                   {"float16", kFloat16},
                                                   {"bfloat16", kBFloat16},
                                                   {"int8", kInt8}};
  if (types.contains(name)) return types.at(name);
  return absl::InvalidArgumentError(
      absl::StrCat("--dtype is '", name, "', want float32, float16, bfloat16 or int8"));
}

absl::StatusOr<Exported> ExportFrom(const FleetOptions& fleet, const std::string& table,
                                    const std::string& path, const ExportFlags& flags,
                                    const ExportOptions& options) {
  if (!flags.checkpoint.empty()) {
    ES_ASSIGN_OR_RETURN(const SavedCheckpoint saved,
                        SavedCheckpoint::Open(flags.checkpoint_dir, flags.checkpoint, fleet.space));
    return saved.Export(table, path, options);
  }
  ES_ASSIGN_OR_RETURN(const Fleet connected, Fleet::Connect(fleet));
  ES_ASSIGN_OR_RETURN(const Table source, connected.OpenTable(table));
  return source.ExportWith(path, options);
}

absl::StatusOr<Table> TableToImport(const Fleet& fleet, const std::string& name,
                                    const std::string& path, const ImportFlags& options) {
  absl::StatusOr<Table> table = fleet.OpenTable(name);
  if (!absl::IsNotFound(table.status())) return table;
  if (options.optimizer.empty()) {
    return absl::NotFoundError(
        absl::StrCat(table.status().message(), "; give --optimizer and --lr to create it"));
  }
  ES_ASSIGN_OR_RETURN(TableDefinition definition,
                      client::DefinitionForFile(path, {options.tensor, options.ids}));
  definition.name = name;
  ES_ASSIGN_OR_RETURN(definition.optimizer, OptimizerNamed(options.optimizer));
  definition.optimizer.lr = options.lr;
  if (!options.capacity.empty() &&
      (!definition.keys || !absl::SimpleAtoi(options.capacity, &definition.keys->capacity))) {
    return absl::InvalidArgumentError("--capacity wants a number of rows, and a file that has ids");
  }
  return fleet.CreateTable(definition);
}

// A signal ends the process before any failure is printed, so this says what the work has left.
void WarnIfInterrupted(const absl::Status& status, const char* warning) {
  if (absl::IsCancelled(status)) absl::FPrintF(stderr, "embedshard: interrupted; %s\n", warning);
}

}  // namespace

absl::Status Save(const Fleet& fleet, const std::string& name, SaveOptions options) {
  options.progress = ProgressLines("saved");
  ES_ASSIGN_OR_RETURN(const Checkpoint saved, fleet.Save(name, options));
  absl::PrintF("saved %s: %d tables, %s written\n", saved.name, saved.steps.size(),
               BytesText(saved.written_bytes));
  return absl::OkStatus();
}

absl::Status SaveOnSchedule(const Fleet& fleet, const std::string& name,
                            const SaveOptions& options) {
  // Any failure is left for the save to report, as is a fleet that cannot save at all.
  const absl::StatusOr<std::vector<TableStatus>> tables = fleet.ListTables();
  if (!tables.ok() || !tables->empty() || !fleet.Checkpoints().ok()) {
    return Save(fleet, WithTime(name), options);
  }
  absl::PrintF("the fleet has no tables, so nothing was saved\n");
  return absl::OkStatus();
}

absl::Status SaveEvery(const FleetOptions& fleet, const std::string& name,
                       const SaveOptions& options, absl::Duration period) {
  if (period < absl::Seconds(1)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--every is ", absl::FormatDuration(period), ", want at least 1s"));
  }
  CatchSignals();
  while (true) {
    for (const absl::Time due = absl::Now() + period; absl::Now() < due;) {
      if (Signalled()) return absl::OkStatus();
      absl::SleepFor(absl::Milliseconds(50));
    }
    // A new connection each time accepts any restore that has been made since.
    const absl::StatusOr<Fleet> connected = Fleet::Connect(fleet);
    absl::Status status =
        connected.ok() ? SaveOnSchedule(*connected, name, options) : connected.status();
    std::fflush(stdout);
    if (absl::IsInvalidArgument(status)) return status;
    if (!status.ok()) absl::FPrintF(stderr, "embedshard: %s\n", status.message());
  }
}

absl::Status Restore(const Fleet& fleet, const std::string& name,
                     const std::vector<std::string>& tables) {
  const Progress progress = ProgressLines("read");
  const absl::StatusOr<Checkpoint> restored =
      tables.empty() ? fleet.Restore(name, progress) : fleet.RestoreTables(name, tables, progress);
  WarnIfInterrupted(restored.status(), "the fleet may be partly restored, so restore it again");
  ES_RETURN_IF_ERROR(restored.status());
  absl::PrintF("restored %s: %d tables, saved at %s\n", restored->name, restored->steps.size(),
               TimeText(restored->time));
  return absl::OkStatus();
}

absl::Status Verify(const Fleet& fleet, const std::string& name) {
  ES_RETURN_IF_ERROR(fleet.Verify(name, ProgressLines("read")));
  ES_ASSIGN_OR_RETURN(const std::vector<Checkpoint> all, fleet.Checkpoints());
  absl::PrintF("verified %s\n", name.empty() ? absl::StrCat(all.size(), " checkpoints") : name);
  return absl::OkStatus();
}

absl::Status Export(const FleetOptions& fleet, const std::string& table, const std::string& path,
                    const ExportFlags& flags) {
  if (flags.checkpoint_dir.empty() != (flags.checkpoint.empty() && flags.since.empty())) {
    return absl::InvalidArgumentError(
        "--checkpoint_dir goes with --checkpoint or --since, and each of those needs it");
  }
  ExportOptions options{.progress = ProgressLines("exported"), .interrupted = fleet.interrupted};
  ES_ASSIGN_OR_RETURN(options.dtype, ExportTypeNamed(flags.dtype));
  std::optional<SavedCheckpoint> since;
  if (!flags.since.empty()) {
    ES_ASSIGN_OR_RETURN(since,
                        SavedCheckpoint::Open(flags.checkpoint_dir, flags.since, fleet.space));
    options.since = &*since;
  }
  ES_ASSIGN_OR_RETURN(const Exported exported, ExportFrom(fleet, table, path, flags, options));
  absl::PrintF("exported %s to %s\n", table, path);
  if (since)
    absl::PrintF("%d rows have changed, and %d have gone\n", exported.rows, exported.removed);
  return absl::OkStatus();
}

absl::Status Import(const Fleet& fleet, const std::string& table, const std::string& path,
                    const ImportFlags& flags) {
  ES_ASSIGN_OR_RETURN(const Table target, TableToImport(fleet, table, path, flags));
  const absl::Status imported =
      target.ImportWith(path, {flags.tensor, flags.ids, std::nullopt, ProgressLines("imported")});
  WarnIfInterrupted(imported, "the table may have only some of the rows, so import it again");
  ES_RETURN_IF_ERROR(imported);
  absl::PrintF("imported %s from %s\n", table, path);
  return absl::OkStatus();
}

}  // namespace embedshard::cli
