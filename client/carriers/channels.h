#pragma once

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "embedshard/client/options.h"
#include "wire/credentials/token_file.h"

namespace embedshard::client {

// One gRPC call of bytes. It must not move once it has started.
struct RawCall {
  grpc::ClientContext context;
  grpc::ByteBuffer reply;
  grpc::Status status;
  std::unique_ptr<grpc::ClientAsyncResponseReader<grpc::ByteBuffer>> reader;
};

// A queue that one thread polls, so that a reply costs no hand-over between threads. All of its
// calls must have ended before it is destroyed.
class ReplyQueue {
 public:
  ~ReplyQueue();

  // The tag of a call that has ended, or null once `patience` has passed.
  void* Next(std::chrono::nanoseconds patience);
  grpc::CompletionQueue* get() { return &queue_; }

 private:
  grpc::CompletionQueue queue_;
};

// What connections to any shard are made with. Any thread may call it.
class Dialer {
 public:
  static absl::StatusOr<std::shared_ptr<Dialer>> Make(const FleetOptions& options);

  // INVALID_ARGUMENT if a token would go to this address in the clear.
  absl::Status CheckAddress(const std::string& address) const;
  std::shared_ptr<grpc::Channel> Dial(const std::string& address) const;
  std::string authorization() const;  // The header's value, or empty.
  void Authorize(grpc::ClientContext& context) const;

 private:
  Dialer() = default;

  bool tls_ = false;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
  grpc::ChannelArguments arguments_;
  std::unique_ptr<wire::TokenFile> token_;
};

// The connection to one shard, which is opened when it is first used.
class Channel {
 public:
  Channel(std::shared_ptr<const Dialer> dialer, std::string address)
      : dialer_(std::move(dialer)), address_(std::move(address)) {}

  // `queue` gives `tag` when the call has ended.
  void Start(const std::string& path, const grpc::ByteBuffer& request,
             std::chrono::milliseconds timeout, RawCall& call, ReplyQueue& queue, void* tag);

 private:
  std::shared_ptr<grpc::Channel> Get();

  const std::shared_ptr<const Dialer> dialer_;
  const std::string address_;
  Mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point dialed_ ABSL_GUARDED_BY(mutex_);
};

absl::Status FromGrpc(const grpc::Status& status);

}  // namespace embedshard::client
