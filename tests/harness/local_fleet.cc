#include "tests/harness/local_fleet.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <map>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tests/harness/status_matchers.h"

namespace embedshard::harness {

LocalFleet::LocalFleet(int shards, std::string device, std::vector<std::string> flags)
    : device_(std::move(device)), flags_(std::move(flags)), shards_(shards) {
  for (int shard = 0; shard < shards; ++shard) Start(shard, {});
  for (int shard = 0; shard < shards; ++shard) AwaitReady(shard);
}

LocalFleet& LocalFleet::Shared(int shards, const std::string& device) {
  static std::map<std::pair<int, std::string>, LocalFleet> fleets;
  LocalFleet& local =
      fleets
          .try_emplace({shards, device}, shards, device, std::vector<std::string>{"--share_memory"})
          .first->second;
  const Fleet fleet = local.Connect();
  for (const TableStatus& table : ValueOf(fleet.ListTables())) {
    EXPECT_OK(fleet.DropTable(table.definition.name));
  }
  return local;
}

void LocalFleet::Start(int shard, const std::vector<std::string>& more_flags) {
  std::vector<std::string> command = {ProgramPath("embedshard-server"),
                                      "--listen=" + shards_[shard].address,
                                      "--metrics_listen=127.0.0.1:0",
                                      absl::StrCat("--shard_index=", shard),
                                      absl::StrCat("--shard_count=", shards_.size()),
                                      "--device=" + device_,
                                      "--cpu_threads=2"};
  command.insert(command.end(), flags_.begin(), flags_.end());
  command.insert(command.end(), more_flags.begin(), more_flags.end());
  shards_[shard].process = std::make_unique<Process>(command);
}

void LocalFleet::AwaitReady(int shard) {
  const std::string line = process(shard).ReadLine();
  const std::vector<std::string> words = absl::StrSplit(line, absl::ByAnyChar(" =\n"));
  if (words.size() < 7 || words[0] != "ready") {
    throw std::runtime_error(absl::StrCat("shard ", shard, " did not start: ", line));
  }
  shards_[shard].address = words[2];
  shards_[shard].metrics_address = words[4];
}

std::string LocalFleet::addresses() const {
  return absl::StrJoin(shards_, ",", [](std::string* out, const Shard& s) { *out += s.address; });
}

Fleet LocalFleet::Connect(FleetOptions options) const {
  options.addresses = addresses();
  options.cpu_threads = 2;
  if (options.retry_timeout == FleetOptions().retry_timeout) options.retry_timeout = {};
  return ValueOf(Fleet::Connect(options));
}

void LocalFleet::Restart(int shard, const std::vector<std::string>& flags) {
  shards_[shard].process.reset();
  Start(shard, flags);
  AwaitReady(shard);
}

std::string LocalFleet::Scrape(int shard) const {
  const std::string& address = metrics_address(shard);
  const sockaddr_in server{.sin_family = AF_INET,
                           .sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1))),
                           .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const std::string request = "GET /metrics HTTP/1.0\r\n\r\n";
  std::string reply;
  const int connection = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(connection, reinterpret_cast<const sockaddr*>(&server), sizeof(server)) == 0 &&
      write(connection, request.data(), request.size()) == std::ssize(request)) {
    std::array<char, 4096> block{};
    for (ssize_t size = 0; (size = read(connection, block.data(), block.size())) > 0;) {
      reply.append(block.data(), size);
    }
  }
  close(connection);
  const size_t body = reply.find("\r\n\r\n");
  if (body == std::string::npos) throw std::runtime_error("no metrics at " + address);
  return reply.substr(body + 4);
}

double LocalFleet::Metric(const std::string& series) const {
  double sum = 0;
  bool found = false;
  for (int shard = 0; shard < std::ssize(shards_); ++shard) {
    const std::string text = Scrape(shard);
    const size_t line = text.find("\n" + series + " ");
    if (line == std::string::npos) continue;
    sum += std::stod(text.substr(line + series.size() + 2, 32));
    found = true;
  }
  if (!found) throw std::runtime_error("no shard has " + series);
  return sum;
}

}  // namespace embedshard::harness
