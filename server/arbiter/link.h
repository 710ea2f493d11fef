// How a server calls another process: one of its shard's copies, another shard, or etcd.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "google/protobuf/message_lite.h"
#include "wire/payload.h"

namespace embedshard::server {

struct LinkCall {
  const char* path;  // As in "/embedshard.v1.Replicas/Append".
  const google::protobuf::MessageLite& request;
  google::protobuf::MessageLite& reply;
  std::chrono::milliseconds timeout;
  std::function<bool()> interrupted;  // Optional. It is asked about every 50 ms.
  // Set for a request that has an Envelope, and so may go by lanes: where its payload lies.
  wire::Pools* pools = nullptr;
  wire::Payload payload;
};

// Any thread may call it. It never retries.
class Link {
 public:
  virtual ~Link() = default;

  virtual const std::string& address() const = 0;
  virtual absl::Status Call(const LinkCall& call) = 0;
};

// Makes a link to a shard's primary. The address has '|' between the copies.
using Dial = std::function<absl::StatusOr<std::shared_ptr<Link>>(const std::string& address)>;

}  // namespace embedshard::server
