// embedshard: inspects and looks after a fleet from the command line.

#include <cstdio>
#include <set>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "base/command_line/command_line.h"
#include "base/status_macros.h"
#include "client/cli/commands.h"
#include "client/cli/signals.h"
#include "client/cli/usage.h"
#include "client/transport/discovery.h"
#include "wire/checkpoint_name.h"

ABSL_FLAG(std::string, addresses, "",
          "Every shard's host:port, with commas between, or one with {i} for the index. A shard's "
          "copies have | between them, or {r}. Empty means $EMBEDSHARD_ADDRESSES.");
ABSL_FLAG(std::string, namespace, "",
          "Scopes tables, checkpoints and restores. Empty means the default one.");
ABSL_FLAG(absl::Duration, timeout, absl::Seconds(5), "How long to wait for a shard, as in 500ms.");
ABSL_FLAG(std::string, tls_ca_file, "", "Turns TLS on: who signs the shards' certificates.");
ABSL_FLAG(std::string, tls_cert_file, "", "This client's certificate chain.");
ABSL_FLAG(std::string, tls_key_file, "", "Its key.");
ABSL_FLAG(std::string, tls_server_name, "", "What the shards' certificates name, if not the host.");
ABSL_FLAG(std::string, token_file, "", "Holds a bearer token.");

ABSL_FLAG(bool, json, false, "status: print JSON.");
ABSL_FLAG(bool, incremental, false, "save: write only the rows that have changed.");
ABSL_FLAG(int32_t, keep, 0,
          "save: keep this many whose names differ only in a last number. 0: all.");
ABSL_FLAG(absl::Duration, every, absl::ZeroDuration(), "save: do so on a timer, as NAME-TIME.");
ABSL_FLAG(bool, accept_half_step, false, "heal: go on from a half step that cannot be completed.");
ABSL_FLAG(std::string, to, "", "resize: the new fleet, as in --addresses. Empty means this one.");
ABSL_FLAG(int32_t, shards, 0, "resize: how many shards, for a pattern or to shrink.");
ABSL_FLAG(bool, dry_run, false, "resize: only show the plan.");
ABSL_FLAG(std::vector<std::string>, only, {}, "restore: only these tables, with commas between.");
ABSL_FLAG(std::string, capacity, "", "alter, import: a keyed table's most rows.");
ABSL_FLAG(std::string, when_full, "", "alter: refuse, evict_least_recent or evict_least_frequent.");
ABSL_FLAG(std::string, time_to_live, "", "alter: in updates. 0 means never.");
ABSL_FLAG(bool, unknown_as_zeros, false, "alter: ids without rows read as zeros.");
ABSL_FLAG(std::string, gpu_budget_bytes, "", "alter: a number, or none.");
ABSL_FLAG(std::string, step, "", "alter: the updates that the table counts as having had.");
ABSL_FLAG(std::vector<std::string>, settings, {},
          "alter: more of the optimizer's, as in eps=1e-6,l1=0.1.");
ABSL_FLAG(std::string, dtype, "",
          "export: float32, float16, bfloat16 or int8. Empty means the table's.");
ABSL_FLAG(std::string, checkpoint_dir, "", "export: the directory of the next two.");
ABSL_FLAG(std::string, checkpoint, "", "export: from this checkpoint, and not from a fleet.");
ABSL_FLAG(std::string, since, "", "export: only what has changed since this checkpoint.");
ABSL_FLAG(std::string, ids, "",
          "inspect: the rows to show, with commas between. import: which tensor has the ids.");
ABSL_FLAG(std::string, tensor, "", "import: which of the file's matrices.");
ABSL_FLAG(std::string, optimizer, "",
          "import: create the table if need be, with this optimizer. alter: the new one.");
ABSL_FLAG(float, lr, 0.01F, "import, alter: and this learning rate.");
ABSL_FLAG(int64_t, tables, 8, "bench: tables.");
ABSL_FLAG(int64_t, rows, 100000, "bench: rows in each. alter: the new number.");
ABSL_FLAG(int64_t, dim, 128, "bench: columns in each.");
ABSL_FLAG(int64_t, batch, 4096, "bench: bags on each table in a step.");
ABSL_FLAG(int64_t, bag, 4, "bench: ids in each bag.");
ABSL_FLAG(int64_t, steps, 100, "bench: steps to time.");

namespace embedshard::cli {
namespace {

using absl::GetFlag;

// A flag takes the place of its variable.
Credentials GivenCredentials() {
  Credentials credentials = Credentials::FromEnvironment();
  for (const auto& [flag, field] : {std::pair{&FLAGS_tls_ca_file, &credentials.tls_ca_file},
                                    {&FLAGS_tls_cert_file, &credentials.tls_cert_file},
                                    {&FLAGS_tls_key_file, &credentials.tls_key_file},
                                    {&FLAGS_tls_server_name, &credentials.tls_server_name},
                                    {&FLAGS_token_file, &credentials.token_file}}) {
    if (!GetFlag(*flag).empty()) *field = GetFlag(*flag);
  }
  return credentials;
}

// Some of alter's flags have defaults for other commands, so only those that were typed count.
absl::StatusOr<Settings> TypedSettings(const std::set<std::string>& typed) {
  Settings settings;
  for (const std::string& name : FlagsOf("alter")) {
    if (name == "settings" || !typed.contains(name)) continue;
    settings[name] = absl::FindCommandLineFlag(name)->CurrentValue();
  }
  for (const std::string& setting : GetFlag(FLAGS_settings)) {
    if (!settings
             .insert(std::pair<std::string, std::string>(
                 absl::StrSplit(setting, absl::MaxSplits('=', 1))))
             .second) {
      return absl::InvalidArgumentError(
          absl::StrCat("'", setting, "' sets what has been set already"));
    }
  }
  return settings;
}

absl::Status Run(const std::string& command, const std::string& name, const std::string& file,
                 const std::set<std::string>& typed) {
  ES_RETURN_IF_ERROR(CheckFlags(command, typed));
  ES_RETURN_IF_ERROR(CheckNamespace(GetFlag(FLAGS_namespace)));
  const auto timeout = absl::ToChronoMilliseconds(GetFlag(FLAGS_timeout));
  if (timeout.count() < 1) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--timeout is %s, want at least 1ms", absl::FormatDuration(GetFlag(FLAGS_timeout))));
  }
  FleetOptions options{.addresses = GetFlag(FLAGS_addresses),
                       .credentials = GivenCredentials(),
                       .connect_timeout = timeout,
                       .timeout = timeout,
                       .retry_timeout = timeout,
                       .space = GetFlag(FLAGS_namespace)};
  if (command == "status") return PrintStatus(options, GetFlag(FLAGS_json));
  if (command == "health") return client::CheckHealth(options);
  // A shard that is there may take longer over real work.
  if (command != "tables") options.timeout = std::max(timeout, FleetOptions().timeout);

  const SaveOptions saving{.incremental = GetFlag(FLAGS_incremental), .keep = GetFlag(FLAGS_keep)};
  if (command == "save" && GetFlag(FLAGS_every) != absl::ZeroDuration()) {
    return SaveEvery(options, name, saving, GetFlag(FLAGS_every));
  }
  if (command == "bench") {
    ES_ASSIGN_OR_RETURN(const Fleet fleet, Fleet::Connect(options));
    return Bench(fleet, {GetFlag(FLAGS_tables), GetFlag(FLAGS_rows), GetFlag(FLAGS_dim),
                         GetFlag(FLAGS_batch), GetFlag(FLAGS_bag), GetFlag(FLAGS_steps)});
  }

  // Those two stop between their steps. A signal interrupts the rest, which then give back the
  // fleet's lease and remove an unfinished file.
  CatchSignals();
  options.interrupted = Signalled;
  const absl::Cleanup end = [] {
    std::fflush(stdout);
    EndIfSignalled();
  };
  if (command == "export") {
    return Export(options, name, file,
                  {GetFlag(FLAGS_dtype), GetFlag(FLAGS_checkpoint_dir), GetFlag(FLAGS_checkpoint),
                   GetFlag(FLAGS_since)});
  }
  ES_ASSIGN_OR_RETURN(const Fleet fleet, Fleet::Connect(options));
  if (command == "inspect") return Inspect(fleet, name, GetFlag(FLAGS_ids));
  if (command == "alter") {
    ES_ASSIGN_OR_RETURN(const Settings settings, TypedSettings(typed));
    return Alter(fleet, name, settings);
  }
  if (command == "tables") return PrintTables(fleet);
  if (command == "save") {
    return name.empty() ? SaveOnSchedule(fleet, "", saving) : Save(fleet, name, saving);
  }
  if (command == "restore") return Restore(fleet, name, GetFlag(FLAGS_only));
  if (command == "checkpoints") return PrintCheckpoints(fleet);
  if (command == "verify") return Verify(fleet, name);
  if (command == "delete") return fleet.DeleteCheckpoint(name);
  if (command == "heal") return fleet.Heal(GetFlag(FLAGS_accept_half_step));
  if (command == "switchover") return Switchover(fleet, name);
  if (command == "layout") return PrintLayout(fleet);
  if (command == "resize")
    return Resize(fleet, {GetFlag(FLAGS_to), GetFlag(FLAGS_shards), GetFlag(FLAGS_dry_run)});
  if (command == "reset") return fleet.Reset();

  return Import(fleet, name, file,
                {GetFlag(FLAGS_tensor), GetFlag(FLAGS_ids), GetFlag(FLAGS_optimizer),
                 GetFlag(FLAGS_lr), GetFlag(FLAGS_capacity)});
}

int Report(const absl::Status& status) {
  std::fflush(stdout);
  if (!status.ok()) absl::FPrintF(stderr, "embedshard: %s\n", status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace embedshard::cli

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(embedshard::cli::Usage());
  absl::SetFlagsUsageConfig({
      .contains_help_flags = [](auto file) { return absl::EndsWith(file, "cli/main.cc"); },
      .version_string = [] { return "embedshard " EMBEDSHARD_VERSION "\n"; },
  });
  absl::StatusOr<std::vector<std::string>> words = embedshard::ParseCommandLine(argc, argv);
  if (!words.ok()) return embedshard::cli::Report(words.status());
  if (!embedshard::cli::IsCommand(*words)) {
    absl::FPrintF(stderr, "%s\n", embedshard::cli::Usage());
    return 2;
  }
  words->resize(3);
  return embedshard::cli::Report(embedshard::cli::Run(
      (*words)[0], (*words)[1], (*words)[2], embedshard::cli::TypedFlags({argv, argv + argc})));
}
