#pragma once

#include <future>
#include <memory>
#include <string>
#include <utility>

#include "embedshard/v1/shard.pb.h"
#include "server/rpc/service.h"
#include "tests/harness/status_matchers.h"
#include "tests/server/begin_call.h"
#include "tests/server/deferred_backend.h"
#include "tests/server/messages.h"

namespace embedshard::server {

template <typename Reply>
using Pending = std::shared_future<absl::StatusOr<Reply>>;

// `method` is as in "Shard/Lookup".
template <typename Reply>
Pending<Reply> BeginCall(Service& service, const std::string& method,
                         const google::protobuf::Message& request) {
  return BeginRawCall<Reply>(service, method, request.SerializeAsString(),
                             [](const std::string& body) {
                               Reply reply;
                               EXPECT_TRUE(reply.ParseFromString(body));
                               return reply;
                             });
}

// A whole shard without gRPC, on a back end that behaves as a GPU does. Requests are in protobuf's
// text format.
class DeferredShard {
 public:
  explicit DeferredShard(ShardId id, const Limits& limits = {})
      : shard(id, std::unique_ptr<kernels::Backend>(backend), limits,
              [this](const absl::Status&) { ++failures; }) {
    Start();
  }

  // Forgets all but the tables.
  void Start() {
    service.reset();
    registry_ = std::make_unique<prometheus::Registry>();
    service = harness::ValueOf(Service::Start({}, shard, *registry_));
  }

  // While the device is idle, a lookup or a part runs on this thread, as far as it can go.
  template <typename Reply>
  Pending<Reply> Begin(const std::string& method, const google::protobuf::Message& request) {
    return BeginCall<Reply>(*service, "Shard/" + method, request);
  }

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Ask(const std::string& method, const std::string& text) {
    return Begin<Reply>(method, Parse<Request>(text)).get();
  }

  kernels::DeferredBackend* const backend = new kernels::DeferredBackend;
  std::atomic<int> failures = 0;
  Shard shard;

 private:
  std::unique_ptr<prometheus::Registry> registry_;

 public:
  std::unique_ptr<Service> service;
};

}  // namespace embedshard::server
