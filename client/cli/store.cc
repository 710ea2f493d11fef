// The commands that move rows to and from files.

#include <cstdio>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/size_text.h"
#include "base/status_macros.h"
#include "client/admin/table_files.h"
#include "client/cli/commands.h"
#include "client/cli/signals.h"
#include "client/cli/text.h"

namespace embedshard::cli {
namespace {

std::string WithTime(const std::string& name) {
  return absl::StrCat(name.empty() ? "auto" : name, "-",
                      absl::FormatTime("%Y%m%d%H%M%S", absl::Now(), absl::UTCTimeZone()));
}

absl::StatusOr<Optimizer> OptimizerNamed(const std::string& name, float lr) {
  for (const Optimizer& optimizer : {Optimizer::RowwiseAdagrad(lr), Optimizer::Sgd(lr),
                                     Optimizer::Adagrad(lr), Optimizer::Adam(lr)}) {
    if (name == NameOf(optimizer.kind)) return optimizer;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--optimizer is '", name, "', want rowwise_adagrad, sgd, adagrad or adam"));
}

absl::StatusOr<Table> TableToImport(const Fleet& fleet, const std::string& name,
                                    const std::string& path, const ImportOptions& options) {
  absl::StatusOr<Table> table = fleet.OpenTable(name);
  if (!absl::IsNotFound(table.status())) return table;
  if (options.optimizer.empty()) {
    return absl::NotFoundError(
        absl::StrCat(table.status().message(), "; give --optimizer and --lr to create it"));
  }
  ES_ASSIGN_OR_RETURN(TableDefinition definition, client::DefinitionForFile(path, options.tensor));
  definition.name = name;
  ES_ASSIGN_OR_RETURN(definition.optimizer, OptimizerNamed(options.optimizer, options.lr));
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

absl::Status Restore(const Fleet& fleet, const std::string& name) {
  const absl::StatusOr<Checkpoint> restored = fleet.Restore(name, ProgressLines("read"));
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

absl::Status Export(const Fleet& fleet, const std::string& table, const std::string& path) {
  ES_ASSIGN_OR_RETURN(const Table source, fleet.OpenTable(table));
  ES_RETURN_IF_ERROR(source.Export(path, ProgressLines("exported")));
  absl::PrintF("exported %s to %s\n", table, path);
  return absl::OkStatus();
}

absl::Status Import(const Fleet& fleet, const std::string& table, const std::string& path,
                    const ImportOptions& options) {
  ES_ASSIGN_OR_RETURN(const Table target, TableToImport(fleet, table, path, options));
  const absl::Status imported = target.Import(path, options.tensor, ProgressLines("imported"));
  WarnIfInterrupted(imported, "the table may have only some of the rows, so import it again");
  ES_RETURN_IF_ERROR(imported);
  absl::PrintF("imported %s from %s\n", table, path);
  return absl::OkStatus();
}

}  // namespace embedshard::cli
