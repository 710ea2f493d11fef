#include "server/flags/flags.h"

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "base/command_line/command_line.h"
#include "base/host_port.h"
#include "base/log/log.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "wire/copies.h"

using embedshard::ByteSize;

namespace {
constexpr embedshard::server::Limits kDefaults;
}  // namespace

ABSL_FLAG(std::string, listen, "127.0.0.1:7470", "host:port for gRPC. Port 0 takes a free one.");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9470", "host:port for /metrics, or empty.");
ABSL_FLAG(std::string, health_listen, "", "host:port for health checks alone, without TLS.");
ABSL_FLAG(int32_t, shard_index, 0, "This shard's place in its fleet, from 0.");
ABSL_FLAG(int32_t, shard_count, 1, "The number of shards in the fleet.");
ABSL_FLAG(
    bool, may_join, false,
    "Lets --shard_index be --shard_count or more: the shard waits for a resize to take it in.");
ABSL_FLAG(
    bool, follow_resizes, true,
    "If the checkpoint directory's fleet has been resized from --shard_count, go on with that.");
ABSL_FLAG(std::string, device, "auto", "auto, cpu or cuda:N.");
ABSL_FLAG(std::string, checkpoint_dir, "", "A directory that all of the fleet's shards share.");
ABSL_FLAG(bool, share_memory, false, "Hand buffers to this user's clients on this host.");
ABSL_FLAG(int32_t, cpu_threads, 0, "Threads for the CPU's kernels. 0 means one for each core.");
ABSL_FLAG(int32_t, request_threads, 8, "Requests that are worked on at once.");
ABSL_FLAG(std::string, log_format, "text", "text or json.");
ABSL_FLAG(int32_t, parent_pid, 0, "Stop once this process is not the parent. 0 means never.");

ABSL_FLAG(std::string, tls_cert_file, "", "This shard's certificate chain, in PEM.");
ABSL_FLAG(std::string, tls_key_file, "", "Its key.");
ABSL_FLAG(std::string, tls_client_ca_file, "", "Require clients' certificates that these signed.");
ABSL_FLAG(std::string, token_file, "", "Bearer tokens that may do anything, one on a line.");
ABSL_FLAG(std::string, read_only_token_file, "", "Bearer tokens that may only look up.");
ABSL_FLAG(bool, insecure, false, "Listen beyond loopback even without TLS and authentication.");

ABSL_FLAG(std::string, peers, "",
          "All of this shard's copies, in order, as in a:7470|b:7470; or the fleet's addresses.");
ABSL_FLAG(int32_t, replica_index, 0, "This copy's place in --peers, from 0.");
ABSL_FLAG(int32_t, replica_count, 0, "The number of copies, if --peers has {r}. 0 means 2.");
ABSL_FLAG(absl::Duration, failover_timeout, absl::Seconds(2),
          "How long a copy may be silent before the others go on without it.");
ABSL_FLAG(std::string, peer_token_file, "",
          "Bearer tokens for the copies alone. It sends the first.");
ABSL_FLAG(std::string, peer_tls_ca_file, "",
          "Who signs other servers' certificates. Empty means --tls_client_ca_file.");
ABSL_FLAG(std::string, peer_tls_server_name, "", "What those name, if not the hosts.");
ABSL_FLAG(
    std::string, arbiter, "",
    "etcd://HOST:PORT[,HOST:PORT][/PREFIX], or file:///FOLDER. Empty means --checkpoint_dir.");
ABSL_FLAG(std::string, arbiter_tls_ca_file, "", "Turns TLS on: who signs etcd's certificates.");
ABSL_FLAG(std::string, arbiter_tls_cert_file, "", "The certificate chain to show etcd.");
ABSL_FLAG(std::string, arbiter_tls_key_file, "", "Its key.");

ABSL_FLAG(ByteSize, max_message_bytes, ByteSize{kDefaults.message_bytes},
          "The largest request, and reply.");
ABSL_FLAG(ByteSize, max_update_bytes, ByteSize{kDefaults.update_bytes},
          "In one update, over its ranks.");
ABSL_FLAG(int64_t, max_update_ids, kDefaults.update_ids, "In one update, over its ranks.");
ABSL_FLAG(int64_t, max_tables, kDefaults.tables, "In the fleet.");
ABSL_FLAG(ByteSize, max_ticket_bytes, ByteSize{kDefaults.ticket_bytes},
          "Of lookups kept for their updates.");
ABSL_FLAG(ByteSize, max_snapshot_bytes, ByteSize{kDefaults.snapshot_bytes},
          "Of host memory, for rows that change during a save. 0 pauses updates instead.");
ABSL_FLAG(int64_t, max_unfinished_updates, kDefaults.unfinished_updates, "Begun, not decided.");
ABSL_FLAG(ByteSize, max_bytes_in_flight, ByteSize{kDefaults.bytes_in_flight},
          "Of lookups; and of updates.");
ABSL_FLAG(ByteSize, max_shared_bytes, ByteSize{kDefaults.shared_bytes}, "With --share_memory.");
ABSL_FLAG(int64_t, max_connections, kDefaults.connections, "A client opens up to 8.");
ABSL_FLAG(absl::Duration, transfer_timeout, absl::FromChrono(kDefaults.transfer_timeout),
          "How long a payload waits for its next stripe.");

namespace embedshard::server {
namespace {

constexpr int64_t kHighest = int64_t{1} << 50;
constexpr int64_t kLeastMessageWithPeers = int64_t{128} << 20;

// Reads flags, and keeps the first complaint.
class Reader {
 public:
  template <typename T>
  T InRange(const absl::Flag<T>& flag, int64_t lowest, int64_t highest = kHighest) {
    const T value = absl::GetFlag(flag);
    Require(value >= lowest && value <= highest,
            absl::StrFormat("--%s is %d, want %d to %d", absl::GetFlagReflectionHandle(flag).Name(),
                            value, lowest, highest));
    return value;
  }

  int64_t Size(const absl::Flag<ByteSize>& flag, int64_t lowest, int64_t highest = kHighest) {
    const int64_t bytes = absl::GetFlag(flag).bytes;
    Require(bytes >= lowest && bytes <= highest,
            absl::StrFormat("--%s is %d bytes, want %s to %s",
                            absl::GetFlagReflectionHandle(flag).Name(), bytes,
                            AbslUnparseFlag(ByteSize{lowest}), AbslUnparseFlag(ByteSize{highest})));
    return bytes;
  }

  // `text` is the flag's value, or a part of it.
  std::string Address(const absl::Flag<std::string>& flag, absl::string_view text) {
    const std::string given(absl::StripAsciiWhitespace(text));
    absl::StatusOr<HostPort> address = ParseHostPort(given);
    // The last number can only be the port here, so an IPv6 host needs no brackets.
    if (const size_t colon = given.rfind(':'); !address.ok() && colon != std::string::npos) {
      const absl::StatusOr<HostPort> bracketed =
          ParseHostPort(absl::StrCat("[", given.substr(0, colon), "]", given.substr(colon)));
      if (bracketed.ok()) address = bracketed;
    }
    Require(address.ok(),
            absl::StrFormat("--%s is '%s', %s", absl::GetFlagReflectionHandle(flag).Name(),
                            absl::GetFlag(flag), address.status().message()));
    return address.ok() ? address->ToString() : "";
  }

  void Require(bool holds, const std::string& complaint) {
    if (!holds) status_.Update(absl::InvalidArgumentError(complaint));
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

// The metrics' server takes a list.
std::string MetricsAddresses(Reader& flags) {
  std::vector<std::string> addresses =
      absl::StrSplit(absl::GetFlag(FLAGS_metrics_listen), ',', absl::SkipWhitespace());
  for (std::string& address : addresses) address = flags.Address(FLAGS_metrics_listen, address);
  return absl::StrJoin(addresses, ",");
}

// gRPC listens there itself, and takes a prefix.
std::string HealthAddress(Reader& flags) {
  const std::string address = absl::GetFlag(FLAGS_health_listen);
  if (address.empty()) return "";
  return flags.Address(FLAGS_health_listen,
                       absl::StripPrefix(absl::StripPrefix(address, "dns:///"), "dns:"));
}

Limits ReadLimits(Reader& flags) {
  const absl::Duration timeout = absl::GetFlag(FLAGS_transfer_timeout);
  flags.Require(
      timeout >= absl::Milliseconds(100) && timeout <= absl::Hours(1),
      absl::StrCat("--transfer_timeout is ", absl::FormatDuration(timeout), ", want 100ms to 1h"));
  // A message of 2 GiB can abort the process.
  return {.message_bytes = flags.Size(FLAGS_max_message_bytes, 1 << 20, 2000 << 20),
          .update_bytes = flags.Size(FLAGS_max_update_bytes, 1 << 20),
          .update_ids = flags.InRange(FLAGS_max_update_ids, 1, kernels::kMaxBatchSize - 1),
          .tables = flags.InRange(FLAGS_max_tables, 1),
          .ticket_bytes = flags.Size(FLAGS_max_ticket_bytes, 0),
          .unfinished_updates = flags.InRange(FLAGS_max_unfinished_updates, 1),
          .bytes_in_flight = flags.Size(FLAGS_max_bytes_in_flight, 1 << 20),
          .shared_bytes = flags.Size(FLAGS_max_shared_bytes, 0),
          .snapshot_bytes = flags.Size(FLAGS_max_snapshot_bytes, 0),
          .connections = flags.InRange(FLAGS_max_connections, 1),
          .transfer_timeout = absl::ToChronoMilliseconds(timeout)};
}

PeerSettings ReadPeers(Reader& flags, const Settings& settings) {
  const SecurityOptions& security = settings.security;
  const absl::Duration timeout = absl::GetFlag(FLAGS_failover_timeout);
  flags.Require(
      timeout >= absl::Milliseconds(100) && timeout <= absl::Minutes(1),
      absl::StrCat("--failover_timeout is ", absl::FormatDuration(timeout), ", want 100ms to 1m"));
  const std::string authority = absl::GetFlag(FLAGS_peer_tls_ca_file);
  PeerSettings peers{
      .peers = std::string(absl::StripAsciiWhitespace(absl::GetFlag(FLAGS_peers))),
      .index = flags.InRange(FLAGS_replica_index, 0, wire::kMostCopies - 1),
      .count = flags.InRange(FLAGS_replica_count, 0, wire::kMostCopies),
      .arbiter = absl::GetFlag(FLAGS_arbiter),
      .failover_timeout = absl::ToChronoMilliseconds(timeout),
      .to_peers = {authority.empty() ? security.tls_client_ca_file : authority,
                   security.tls_cert_file, security.tls_key_file,
                   absl::GetFlag(FLAGS_peer_tls_server_name), security.peer_token_file},
      .to_arbiter = {absl::GetFlag(FLAGS_arbiter_tls_ca_file),
                     absl::GetFlag(FLAGS_arbiter_tls_cert_file),
                     absl::GetFlag(FLAGS_arbiter_tls_key_file)}};
  if (peers.peers.empty()) {
    flags.Require(peers.index == 0 && peers.count <= 1 && peers.arbiter.empty(),
                  "--replica_index, --replica_count and --arbiter need --peers");
    return peers;
  }
  flags.Require(!peers.arbiter.empty() || !settings.service.checkpoint_dir.empty(),
                "--peers needs an arbiter: a --checkpoint_dir that the copies share, or "
                "--arbiter=etcd://HOST:PORT");
  flags.Require(security.tls_cert_file.empty() == peers.to_peers.tls_ca_file.empty(),
                "with --peers, want both or neither of --tls_cert_file and --peer_tls_ca_file");
  // The copies' own messages are under that limit, and carry a checkpoint's files whole.
  flags.Require(settings.limits.message_bytes >= kLeastMessageWithPeers,
                "--peers needs --max_message_bytes of at least 128MiB");
  const bool authenticates =
      !(security.token_file + security.read_only_token_file + security.tls_client_ca_file).empty();
  flags.Require(!authenticates || !security.peer_token_file.empty(),
                "--peers needs --peer_token_file where clients are authenticated, so that no "
                "trainer can feed a backup");
  return peers;
}

absl::StatusOr<Settings> ReadSettings() {
  Reader flags;
  const std::string format = absl::GetFlag(FLAGS_log_format);
  flags.Require(format == "text" || format == "json",
                absl::StrCat("--log_format is '", format, "', want text or json"));
  const int32_t count = flags.InRange(FLAGS_shard_count, 1, 1 << 16);
  Settings settings{.listen = flags.Address(FLAGS_listen, absl::GetFlag(FLAGS_listen)),
                    .metrics_listen = MetricsAddresses(flags),
                    .health_listen = HealthAddress(flags),
                    .id = {flags.InRange(FLAGS_shard_index, 0,
                                         (absl::GetFlag(FLAGS_may_join) ? 1 << 16 : count) - 1),
                           count},
                    .device = absl::GetFlag(FLAGS_device),
                    .cpu_threads = flags.InRange(FLAGS_cpu_threads, 0, 1024),
                    .parent_pid = flags.InRange(FLAGS_parent_pid, 0, INT32_MAX),
                    .limits = ReadLimits(flags),
                    .security = {.tls_cert_file = absl::GetFlag(FLAGS_tls_cert_file),
                                 .tls_key_file = absl::GetFlag(FLAGS_tls_key_file),
                                 .tls_client_ca_file = absl::GetFlag(FLAGS_tls_client_ca_file),
                                 .token_file = absl::GetFlag(FLAGS_token_file),
                                 .read_only_token_file = absl::GetFlag(FLAGS_read_only_token_file),
                                 .peer_token_file = absl::GetFlag(FLAGS_peer_token_file),
                                 .insecure = absl::GetFlag(FLAGS_insecure)},
                    .service = {.request_threads = flags.InRange(FLAGS_request_threads, 1, 1024),
                                .share_memory = absl::GetFlag(FLAGS_share_memory),
                                .checkpoint_dir = absl::GetFlag(FLAGS_checkpoint_dir),
                                .follows_resizes = absl::GetFlag(FLAGS_follow_resizes)}};
  settings.peers = ReadPeers(flags, settings);
  if (!flags.status().ok()) return flags.status();
  return settings;
}

using FlagValues = std::map<absl::CommandLineFlag*, std::string>;

absl::Status SetFlag(absl::string_view text, FlagValues& earlier) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits('=', 1));
  absl::CommandLineFlag* const flag =
      absl::FindCommandLineFlag(absl::StripPrefix(parts.first, "--"));
  if (!absl::StartsWith(text, "--") || flag == nullptr ||
      !absl::EndsWith(flag->Filename(), "flags/flags.cc")) {
    return absl::InvalidArgumentError(absl::StrCat("'", text, "' is not a flag of the server"));
  }
  earlier.try_emplace(flag, flag->CurrentValue());
  const bool has_value = absl::StrContains(text, '=');
  std::string error = "want --NAME=VALUE";
  if ((has_value || flag->IsOfType<bool>()) &&
      flag->ParseFrom(has_value ? parts.second : "true", &error)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("got '", text, "': ", error));
}

}  // namespace

absl::StatusOr<Settings> ParseFlags(int argc, char** argv) {
  absl::SetProgramUsageMessage("Serves one shard of a fleet's embedding tables.");
  absl::SetFlagsUsageConfig({
      .contains_help_flags = [](auto file) { return absl::EndsWith(file, "flags/flags.cc"); },
      .version_string = [] { return "embedshard-server " EMBEDSHARD_VERSION "\n"; },
  });
  ES_ASSIGN_OR_RETURN(const std::vector<std::string> arguments, ParseCommandLine(argc, argv));
  SetLogFormat(absl::GetFlag(FLAGS_log_format) == "json");
  if (arguments.empty()) return ReadSettings();
  return absl::InvalidArgumentError(
      absl::StrCat("got '", absl::StrJoin(arguments, " "), "', want only flags"));
}

absl::StatusOr<Settings> SettingsOf(std::span<const std::string> flags) {
  static Mutex mutex;
  const MutexLock lock(mutex);
  FlagValues earlier;
  const absl::Cleanup restore = [&] {  // absl::FlagSaver would print each.
    std::string error;
    for (const auto& [flag, value] : earlier) flag->ParseFrom(value, &error);
  };
  for (const std::string& flag : flags) ES_RETURN_IF_ERROR(SetFlag(flag, earlier));
  if (!absl::GetFlag(FLAGS_peers).empty()) {
    return absl::InvalidArgumentError("a shard in a trainer's process cannot have --peers");
  }
  return ReadSettings();
}

}  // namespace embedshard::server
