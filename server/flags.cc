#include "server/flags.h"

#include <cstdint>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "server/log.h"

namespace {
constexpr embedshard::server::Limits kDefaults;
}  // namespace

ABSL_FLAG(std::string, listen, "127.0.0.1:7470", "host:port for gRPC. Port 0 takes a free one.");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9470", "host:port for /metrics, or empty.");
ABSL_FLAG(std::string, health_listen, "", "host:port for health checks alone, without TLS.");
ABSL_FLAG(int32_t, shard_index, 0, "This shard's place in its fleet, from 0.");
ABSL_FLAG(int32_t, shard_count, 1, "The number of shards in the fleet.");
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

ABSL_FLAG(int64_t, max_message_bytes, kDefaults.message_bytes, "The largest request, and reply.");
ABSL_FLAG(int64_t, max_update_bytes, kDefaults.update_bytes, "In one update, over its ranks.");
ABSL_FLAG(int64_t, max_update_ids, kDefaults.update_ids, "In one update, over its ranks.");
ABSL_FLAG(int64_t, max_tables, kDefaults.tables, "In the fleet.");
ABSL_FLAG(int64_t, max_ticket_bytes, kDefaults.ticket_bytes, "Of lookups kept for their updates.");
ABSL_FLAG(int64_t, max_unfinished_updates, kDefaults.unfinished_updates, "Begun, not decided.");
ABSL_FLAG(int64_t, max_bytes_in_flight, kDefaults.bytes_in_flight, "Of lookups; and of updates.");
ABSL_FLAG(int64_t, max_shared_bytes, kDefaults.shared_bytes, "With --share_memory.");
ABSL_FLAG(int64_t, max_connections, kDefaults.connections, "A client opens up to 8.");
ABSL_FLAG(absl::Duration, transfer_timeout, absl::FromChrono(kDefaults.transfer_timeout),
          "How long a payload waits for its next stripe.");

namespace embedshard::server {
namespace {

// Reads flags, and keeps the first complaint.
class Reader {
 public:
  template <typename T>
  T InRange(const absl::Flag<T>& flag, int64_t lowest, int64_t highest = int64_t{1} << 50) {
    const T value = absl::GetFlag(flag);
    Require(value >= lowest && value <= highest,
            absl::StrFormat("--%s is %d, want %d to %d", absl::GetFlagReflectionHandle(flag).Name(),
                            value, lowest, highest));
    return value;
  }

  std::string Address(const absl::Flag<std::string>& flag, bool optional) {
    std::string address = absl::GetFlag(flag);
    const size_t colon = address.rfind(':');
    uint32_t port = 0;
    Require((optional && address.empty()) ||
                (colon != 0 && colon != std::string::npos &&
                 absl::SimpleAtoi(address.substr(colon + 1), &port) && port <= 65535),
            absl::StrFormat("--%s is '%s', want host:port",
                            absl::GetFlagReflectionHandle(flag).Name(), address));
    return address;
  }

  void Require(bool holds, const std::string& complaint) {
    if (!holds) status_.Update(absl::InvalidArgumentError(complaint));
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

Limits ReadLimits(Reader& flags) {
  const absl::Duration timeout = absl::GetFlag(FLAGS_transfer_timeout);
  flags.Require(timeout >= absl::Milliseconds(100) && timeout <= absl::Hours(1),
                "want a --transfer_timeout from 100ms to 1h");
  // A message of 2 GiB can abort the process.
  return {.message_bytes = flags.InRange(FLAGS_max_message_bytes, 1 << 20, 2000 << 20),
          .update_bytes = flags.InRange(FLAGS_max_update_bytes, 1 << 20),
          .update_ids = flags.InRange(FLAGS_max_update_ids, 1, kernels::kMaxBatchSize - 1),
          .tables = flags.InRange(FLAGS_max_tables, 1),
          .ticket_bytes = flags.InRange(FLAGS_max_ticket_bytes, 0),
          .unfinished_updates = flags.InRange(FLAGS_max_unfinished_updates, 1),
          .bytes_in_flight = flags.InRange(FLAGS_max_bytes_in_flight, 1 << 20),
          .shared_bytes = flags.InRange(FLAGS_max_shared_bytes, 0),
          .connections = flags.InRange(FLAGS_max_connections, 1),
          .transfer_timeout = absl::ToChronoMilliseconds(timeout)};
}

}  // namespace

absl::StatusOr<Settings> ParseFlags(int argc, char** argv) {
  absl::SetProgramUsageMessage("Serves one shard of a fleet's embedding tables.");
  absl::SetFlagsUsageConfig({
      .contains_help_flags = [](auto file) { return absl::EndsWith(file, "server/flags.cc"); },
      .version_string = [] { return "embedshard-server " EMBEDSHARD_VERSION "\n"; },
  });
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  const std::string format = absl::GetFlag(FLAGS_log_format);
  SetLogFormat(format == "json");

  Reader flags;
  flags.Require(arguments.size() == 1,
                absl::StrCat("got '", arguments.back(), "', want only flags"));
  flags.Require(format == "text" || format == "json",
                absl::StrCat("--log_format is '", format, "', want text or json"));
  const int32_t count = flags.InRange(FLAGS_shard_count, 1, 1 << 16);
  Settings settings{.listen = flags.Address(FLAGS_listen, false),
                    .metrics_listen = flags.Address(FLAGS_metrics_listen, true),
                    .health_listen = flags.Address(FLAGS_health_listen, true),
                    .id = {flags.InRange(FLAGS_shard_index, 0, int64_t{count} - 1), count},
                    .device = absl::GetFlag(FLAGS_device),
                    .cpu_threads = flags.InRange(FLAGS_cpu_threads, 0, 1024),
                    .parent_pid = absl::GetFlag(FLAGS_parent_pid),
                    .limits = ReadLimits(flags),
                    .security = {.tls_cert_file = absl::GetFlag(FLAGS_tls_cert_file),
                                 .tls_key_file = absl::GetFlag(FLAGS_tls_key_file),
                                 .tls_client_ca_file = absl::GetFlag(FLAGS_tls_client_ca_file),
                                 .token_file = absl::GetFlag(FLAGS_token_file),
                                 .read_only_token_file = absl::GetFlag(FLAGS_read_only_token_file),
                                 .insecure = absl::GetFlag(FLAGS_insecure)},
                    .service = {.request_threads = flags.InRange(FLAGS_request_threads, 1, 1024),
                                .share_memory = absl::GetFlag(FLAGS_share_memory),
                                .checkpoint_dir = absl::GetFlag(FLAGS_checkpoint_dir)}};
  if (!flags.status().ok()) return flags.status();
  return settings;
}

}  // namespace embedshard::server
