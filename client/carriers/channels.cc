#include "client/carriers/channels.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/tls_credentials_options.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "base/status_macros.h"
#include "wire/credentials/pem_mirror.h"
#include "wire/limits.h"

namespace embedshard::client {
namespace {

// Any longer, and the deadline would overflow the clock.
constexpr std::chrono::milliseconds kLongestTimeout = std::chrono::years(1);

constexpr std::chrono::seconds kRedial(2);

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsOf(const Credentials& given) {
  namespace tls = grpc::experimental;
  if (given.tls_cert_file.empty() != given.tls_key_file.empty() ||
      (given.tls_ca_file.empty() && !(given.tls_cert_file + given.tls_server_name).empty())) {
    return absl::InvalidArgumentError(
        "TLS needs tls_ca_file, and both or neither of tls_cert_file and tls_key_file");
  }
  if (given.tls_ca_file.empty()) return grpc::InsecureChannelCredentials();
  // gRPC would wait for a file that is missing, and say nothing.
  ES_RETURN_IF_ERROR(wire::ReadPem(given.tls_ca_file, "tls_ca_file").status());
  std::string certificate;
  std::string key;
  if (!given.tls_cert_file.empty()) {
    ES_ASSIGN_OR_RETURN(certificate, wire::MirrorPem(given.tls_cert_file, "tls_cert_file"));
    ES_ASSIGN_OR_RETURN(key, wire::MirrorPem(given.tls_key_file, "tls_key_file"));
  }
  tls::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(std::make_shared<tls::FileWatcherCertificateProvider>(
      key, certificate, given.tls_ca_file, /*refresh_interval_sec=*/1));
  options.watch_root_certs();
  if (!given.tls_cert_file.empty()) options.watch_identity_key_cert_pairs();
  return tls::TlsCredentials(options);
}

}  // namespace

ReplyQueue::~ReplyQueue() {
  queue_.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) continue;
}

void* ReplyQueue::Next(std::chrono::nanoseconds patience) {
  void* tag = nullptr;
  bool ok = false;
  const auto event = queue_.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + patience);
  return event == grpc::CompletionQueue::GOT_EVENT ? tag : nullptr;
}

absl::StatusOr<std::shared_ptr<Dialer>> Dialer::Make(const FleetOptions& options) {
  // gRPC 1.51 takes a lock between connect() and reading errno. The first time that any lock is
  // contended, Abseil looks for the clock's rate in a file, and its ENOENT would fail the
  // connection. Any wait makes it look now.
  absl::Notification().WaitForNotificationWithTimeout(absl::Microseconds(100));
  const Credentials& given = options.credentials;
  std::shared_ptr<Dialer> dialer(new Dialer);
  dialer->tls_ = !given.tls_ca_file.empty();
  ES_ASSIGN_OR_RETURN(dialer->credentials_, CredentialsOf(given));
  if (!given.token_file.empty()) {
    ES_ASSIGN_OR_RETURN(dialer->token_, wire::TokenFile::Open(given.token_file));
  }

  grpc::ChannelArguments& arguments = dialer->arguments_;
  if (!given.tls_server_name.empty()) arguments.SetSslTargetNameOverride(given.tls_server_name);
  arguments.SetMaxReceiveMessageSize(-1);  // Shards limit their replies.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  // By default a shard that has come back could go unnoticed for two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  const auto keepalive = static_cast<int>(options.keepalive.count());
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                   std::min(2 * keepalive, wire::kKeepaliveTimeoutMs));
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return dialer;
}

absl::Status Dialer::CheckAddress(const std::string& address) const {
  if (token_ == nullptr || tls_ || wire::IsLoopback(address)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the token would reach %s in the clear; set tls_ca_file", address));
}

std::shared_ptr<grpc::Channel> Dialer::Dial(const std::string& address) const {
  return grpc::CreateCustomChannel(address, credentials_, arguments_);
}

std::string Dialer::authorization() const {
  return token_ == nullptr ? "" : "Bearer " + token_->tokens()->front();
}

void Dialer::Authorize(grpc::ClientContext& context) const {
  if (token_ != nullptr) context.AddMetadata("authorization", authorization());
}

// After a name has failed to resolve, gRPC waits for up to two minutes before it looks again, and
// no argument shortens that. A new channel looks at once.
std::shared_ptr<grpc::Channel> Channel::Get() {
  const auto now = std::chrono::steady_clock::now();
  const MutexLock lock(mutex_);
  if (channel_ == nullptr ||
      (now - dialed_ >= kRedial &&
       channel_->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_TRANSIENT_FAILURE)) {
    channel_ = dialer_->Dial(address_);
    dialed_ = now;
  }
  return channel_;
}

void Channel::Start(const std::string& path, const grpc::ByteBuffer& request,
                    std::chrono::milliseconds timeout, RawCall& call, ReplyQueue& queue,
                    void* tag) {
  call.context.set_deadline(std::chrono::system_clock::now() + std::min(timeout, kLongestTimeout));
  dialer_->Authorize(call.context);
  call.reader =
      grpc::GenericStub(Get()).PrepareUnaryCall(&call.context, path, request, queue.get());
  call.reader->StartCall();
  call.reader->Finish(&call.reply, &call.status, tag);
}

absl::Status FromGrpc(const grpc::Status& status) {
  // Past its memory quota, a shard's gRPC resets calls at random, even those that the shard has
  // taken. Only the text tells that from the shard's own refusal, which has changed nothing.
  // Its versions word that differently, but all name HTTP/2's frame.
  if (status.error_code() == grpc::RESOURCE_EXHAUSTED &&
      absl::StrContains(status.error_message(), "RST_STREAM")) {
    return absl::UnavailableError(status.error_message());
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace embedshard::client
