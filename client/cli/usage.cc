#include "client/cli/usage.h"

#include <algorithm>
#include <cstdio>
#include <map>
#include <string_view>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/reflection.h"
#include "absl/strings/str_format.h"

namespace embedshard::cli {
namespace {

constexpr char kUsage[] =
    R"(usage: embedshard COMMAND [--addresses=HOST:PORT,...] [--namespace=NAME] [--timeout=5s]

  status             Shows each shard, and fails unless the fleet is whole and healthy.
  health             Fails unless the process at the one address is alive.
  tables             Shows each table.
  inspect TABLE      Shows the spread of its norms and accumulators, and the rows of --ids.
  alter TABLE        Changes its size, eviction, GPU budget, optimizer or step, while it trains.
  layout             Shows where each table's partitions are, and why.
  resize             Moves the tables to the shards given by --to or --shards, or evens them out.
  save [NAME]        Saves a checkpoint.
  restore [NAME]     Replaces all tables with a checkpoint's: by default, the latest's.
  checkpoints        Shows each checkpoint.
  verify [NAME]      Checks a checkpoint's files, by default those of all, without restoring.
  delete NAME        Deletes a checkpoint.
  heal               Completes or drops the updates that dead trainers have left unfinished.
  switchover SHARD   Makes a backup that shard's primary.
  reset              Drops all tables, and lets a fleet that has lost rows start afresh.
  export TABLE FILE  Writes a table's weights as safetensors.
  import TABLE FILE  Sets a table's weights from safetensors or .npy.
  bench              Times lookups and updates on tables of its own.

--help lists the flags.)";

struct Command {
  size_t fewest_arguments = 0;
  size_t most_arguments = 0;
  std::set<std::string> flags;  // A flag that no command lists is for all.
};

std::map<std::string, Command> Commands() {
  return {{"status", {0, 0, {"json"}}},
          {"health", {}},
          {"tables", {}},
          {"inspect", {1, 1, {"ids"}}},
          {"alter",
           {1,
            1,
            {"rows", "capacity", "when_full", "time_to_live", "unknown_as_zeros",
             "gpu_budget_bytes", "step", "optimizer", "lr", "settings"}}},
          {"layout", {}},
          {"resize", {0, 0, {"to", "shards", "dry_run"}}},
          {"save", {0, 1, {"incremental", "keep", "every"}}},
          {"restore", {0, 1, {"only"}}},
          {"checkpoints", {}},
          {"verify", {0, 1}},
          {"delete", {1, 1}},
          {"heal", {0, 0, {"accept_half_step"}}},
          {"switchover", {1, 1}},
          {"reset", {}},
          {"export", {2, 2, {"dtype", "checkpoint_dir", "checkpoint", "since"}}},
          {"import", {2, 2, {"tensor", "ids", "optimizer", "lr", "capacity"}}},
          {"bench", {0, 0, {"tables", "rows", "dim", "batch", "bag", "steps"}}}};
}

}  // namespace

const char* Usage() { return kUsage; }

bool IsCommand(const std::vector<std::string>& words) {
  const std::map<std::string, Command> commands = Commands();
  const auto found = words.empty() ? commands.end() : commands.find(words[0]);
  return found != commands.end() && words.size() - 1 >= found->second.fewest_arguments &&
         words.size() - 1 <= found->second.most_arguments;
}

std::set<std::string> FlagsOf(const std::string& command) { return Commands().at(command).flags; }

std::set<std::string> TypedFlags(std::span<char* const> arguments) {
  std::set<std::string> typed;
  for (const std::string_view argument : arguments) {
    if (argument == "--") break;
    if (!argument.starts_with('-')) continue;
    std::string_view flag = argument.substr(0, argument.find('='));
    flag.remove_prefix(std::min(flag.find_first_not_of('-'), flag.size()));
    if (flag.starts_with("no") && absl::FindCommandLineFlag(std::string(flag)) == nullptr)
      flag.remove_prefix(2);
    typed.emplace(flag);
  }
  return typed;
}

absl::Status CheckFlags(const std::string& command, const std::set<std::string>& typed) {
  const std::set<std::string> narrowing = {"dry_run", "only", "checkpoint", "checkpoint_dir"};
  const std::map<std::string, Command> commands = Commands();
  for (const std::string& name : typed) {
    const auto takes = [&](const auto& entry) { return entry.second.flags.contains(name); };
    if (takes(*commands.find(command)) || std::ranges::none_of(commands, takes)) continue;
    if (narrowing.contains(name)) {
      return absl::InvalidArgumentError(absl::StrFormat("%s does not take --%s, which is for %s",
                                                        command, name,
                                                        absl::FindCommandLineFlag(name)->Help()));
    }
    absl::FPrintF(stderr, "embedshard: %s does not use --%s\n", command, name);
  }
  return absl::OkStatus();
}

}  // namespace embedshard::cli
