// What two lanes bring to a new shard. The first byte says how many bytes come at a time, and "||"
// ends the first lane's.
#include "server/lanes/lane.h"

#include <sys/socket.h>

#include <array>
#include <cstring>
#include <optional>
#include <thread>

#include "absl/strings/str_split.h"
#include "embedshard/v1/shard.pb.h"
#include "tests/fuzz/mutation.h"
#include "tests/fuzz/targets.h"
#include "wire/limits.h"

namespace embedshard::fuzz {
namespace {

using server::Access;

constexpr char kKnown[] = "Bearer known";

// A lane, and the client's end of its socket.
class Peer {
 public:
  Peer(server::LaneResources& resources, std::string_view bytes)
      : resources_(resources), unsent_(std::string(wire::kLaneGreeting).append(bytes)) {
    std::array<int, 2> ends{};
    Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "socketpair");
    own_ = Descriptor(ends[0]);
    lane_.emplace(Descriptor(ends[1]), resources, [] {});
  }

  // False once it has nothing more to send. Each call that runs adds whether it has succeeded.
  bool Feed(size_t count, std::vector<bool>& outcomes) {
    if (!lane_) return false;
    const ssize_t sent = send(own_.get(), unsent_.data(), std::min(count, unsent_.size()), 0);
    unsent_.erase(0, std::max<ssize_t>(sent, 0));
    std::shared_ptr<server::LaneCall> ready;
    if (!lane_->Advance([] { return false; }, ready).ok()) lane_.reset();
    if (ready != nullptr) {
      ready->Run(resources_.door);
      while (ready->answer() == nullptr) std::this_thread::yield();
      outcomes.push_back(ready->answer()->status.ok());
    }
    for (std::array<char, 4096> bin{}; recv(own_.get(), bin.data(), bin.size(), 0) > 0;) continue;
    return !unsent_.empty() || ready != nullptr;
  }

  bool open() const { return lane_.has_value(); }

 private:
  server::LaneResources& resources_;
  std::string unsent_;
  Descriptor own_;
  std::optional<server::Lane> lane_;
};

bool Run(std::string_view input) {
  if (input.empty()) return false;
  server::Shard shard({0, 1}, *kernels::OpenBackend("cpu", 1), {.message_bytes = 1 << 20},
                      [](const absl::Status& failure) { Require(false, failure.ToString()); });
  server::Timing timing;
  Require(shard.Create({.name = "a", .rows = 8, .dim = 2}, 1, timing).ok(), "a table is created");
  prometheus::Registry registry;
  const auto service = *server::Service::Start({.request_threads = 1}, shard, registry);
  // With these rights no call waits for another. The target `request` has the other methods.
  server::ServiceDoor door(*service, [](std::string_view authorization) {
    return authorization == kKnown ? Access::kLookup : Access::kNone;
  });

  server::LaneResources resources{door, shard, service->transfers(), nullptr};
  const std::pair<std::string, std::string> bytes =
      absl::StrSplit(std::string(input.substr(1)), absl::MaxSplits("||", 1));
  const size_t count = static_cast<uint8_t>(input[0]) + 1;
  std::vector<bool> outcomes;
  Peer first(resources, bytes.first);
  Peer second(resources, bytes.second);
  for (bool more = true; more;) {
    more = first.Feed(count, outcomes);
    more |= second.Feed(count, outcomes);
  }
  Require(!shard.Tables()[0]->counters().changed, "no row changes");
  return first.open() && second.open() && outcomes == std::vector{true};
}

std::string Bytes(const v1::LaneRequest& head) {
  const auto size = static_cast<uint32_t>(head.ByteSizeLong());
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + head.SerializeAsString();
}

std::vector<std::string> Seeds() {
  v1::LookupRequest request;
  request.add_tables()->set_name("a");
  v1::Tensor& ids = *request.add_features()->mutable_ids();
  ids.set_dtype(v1::INT32);
  ids.set_size(8);
  request.mutable_envelope()->set_size(8);
  const std::string rest = request.SerializeAsString() + std::string(8, '\0');

  v1::LaneRequest other;
  other.set_call(7);
  other.set_lanes(2);
  other.set_payload_size(8);
  other.set_reply_size(wire::Aligned(16));
  other.set_authorization(kKnown);
  v1::LaneRequest leader = other;
  other.set_place(1);
  leader.set_path("/embedshard.v1.Shard/Lookup");
  leader.set_message_size(static_cast<int64_t>(request.ByteSizeLong()));
  v1::LaneRequest alone = leader;
  alone.set_lanes(1);
  return {"\xff" + Bytes(alone) + rest, "\x02" + Bytes(leader) + rest + "||" + Bytes(other)};
}

// Changes a field of either lane's first head.
void Mutate(std::string& input, uint32_t seed) {
  std::minstd_rand random(seed);
  const size_t second = input.find("||");
  const size_t at = second != std::string::npos && random() % 2 == 0 ? second + 2 : 1;
  uint32_t size = 0;
  if (input.size() < at + sizeof(size)) return;
  std::memcpy(&size, &input[at], sizeof(size));
  v1::LaneRequest head;
  if (!head.ParseFromString(input.substr(at + sizeof(size), size))) return;
  MutateField(head, random);
  input.replace(at, sizeof(size) + size, Bytes(head));
}

}  // namespace

Target LaneTarget() { return {Run, Seeds, Mutate}; }

}  // namespace embedshard::fuzz
