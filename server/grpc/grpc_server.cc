#include "server/grpc/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/security/tls_credentials_options.h>

#include <algorithm>
#include <condition_variable>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/log/log.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "server/grpc/acceptor.h"
#include "server/grpc/raw_services.h"
#include "wire/credentials/pem_mirror.h"
#include "wire/limits.h"
#include "wire/slices.h"

namespace embedshard::server {
namespace {

using Connections = grpc::experimental::ExternalConnectionAcceptor;

constexpr char kShardService[] = "embedshard.v1.Shard";
// How long a shutdown waits for replies to be sent.
constexpr std::chrono::seconds kShutdownGrace(5);
// Every connection is replaced after this long, and cut after as long again. That frees what a
// stalled call holds, and retires old certificates.
constexpr int kConnectionAgeMs = 600'000;
constexpr int kHandshakeMs = 20'000;
constexpr int kStreamsOnAConnection = 256;

// Counts the calls whose replies have not yet been sent. gRPC's own graceful shutdown would also
// wait for idle clients to hang up.
class OpenCalls {
 public:
  // The reactor deletes itself.
  grpc::ServerUnaryReactor* Open() {
    const MutexLock lock(mutex_);
    ++count_;
    return new Reactor(*this);
  }

  void AwaitNone(std::chrono::seconds patience) {
    MutexLock lock(mutex_);
    closed_.wait_for(lock, patience,
                     [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return count_ == 0; });
  }

 private:
  class Reactor final : public grpc::ServerUnaryReactor {
   public:
    explicit Reactor(OpenCalls& calls) : calls_(calls) {}

    void OnDone() override {
      const MutexLock lock(calls_.mutex_);
      if (--calls_.count_ == 0) calls_.closed_.notify_all();
      delete this;
    }

   private:
    OpenCalls& calls_;
  };

  Mutex mutex_;
  std::condition_variable closed_;
  int count_ ABSL_GUARDED_BY(mutex_) = 0;
};

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsOf(
    const SecurityOptions& security) {
  namespace tls = grpc::experimental;
  if (security.tls_cert_file.empty()) return grpc::InsecureServerCredentials();
  const auto warn = [](const absl::Status& problem) {
    Log(Level::kWarning, "what was last read is still in use", problem);
  };
  ES_ASSIGN_OR_RETURN(const std::string certificate,
                      wire::MirrorPem(security.tls_cert_file, "--tls_cert_file", warn));
  ES_ASSIGN_OR_RETURN(const std::string key,
                      wire::MirrorPem(security.tls_key_file, "--tls_key_file", warn));
  tls::TlsServerCredentialsOptions options(std::make_shared<tls::FileWatcherCertificateProvider>(
      key, certificate, security.tls_client_ca_file,
      /*refresh_interval_sec=*/1));
  options.watch_identity_key_cert_pairs();
  if (!security.tls_client_ca_file.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(options);
}

void Configure(const Limits& limits, grpc::ServerBuilder& builder) {
  // A payload of the largest size still needs its message around it. Call has the exact checks.
  const int64_t largest = limits.message_bytes + std::min(limits.message_bytes, int64_t{16} << 20);
  builder.SetMaxReceiveMessageSize(static_cast<int>(std::min<int64_t>(largest, INT32_MAX)));
  // The receive limit is checked after buffering and before decompression: it bounds no memory.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  grpc::ResourceQuota quota;
  quota.Resize(std::max({2 * limits.message_bytes, limits.bytes_in_flight, int64_t{256} << 20}));
  builder.SetResourceQuota(quota);

  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, int>>{
           {GRPC_ARG_KEEPALIVE_TIME_MS, wire::kKeepaliveMs},
           {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, wire::kKeepaliveTimeoutMs},
           {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
           {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
           {GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, wire::kShortestPingIntervalMs},
           {GRPC_ARG_MAX_CONNECTION_AGE_MS, kConnectionAgeMs},
           {GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS, kConnectionAgeMs},
           {GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMs},
           {GRPC_ARG_MAX_CONCURRENT_STREAMS, kStreamsOnAConnection}}) {
    builder.AddChannelArgument(name, value);
  }
}

// From gRPC's form, such as "ipv6:%5B::1%5D:40000".
std::string AddressOf(const std::string& peer) {
  return absl::StrReplaceAll(peer, {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
}

}  // namespace

struct GrpcServer::State {
  grpc::ServerUnaryReactor* Carry(Service& service, size_t method,
                                  grpc::CallbackServerContext* context,
                                  const grpc::ByteBuffer* request, grpc::ByteBuffer* reply) {
    grpc::ServerUnaryReactor* const reactor = calls.Open();
    const auto pieces = std::make_shared<const wire::Pieces>(*request);
    const_cast<grpc::ByteBuffer*>(request)->Clear();  // A part may wait for long.
    const auto& metadata = context->client_metadata();
    const auto header = metadata.find("authorization");
    service.Handle(
        method, {.request = pieces->views(),
                 .request_owner = pieces,
                 .access = doorkeeper.AccessOf(
                     header == metadata.end()
                         ? std::string_view()
                         : std::string_view(header->second.data(), header->second.size())),
                 .cancelled = [context] { return context->IsCancelled(); },
                 .finish =
                     [=](const absl::Status& status, std::string message, wire::HostBytes payload) {
                       if (status.ok())
                         *reply = wire::ToBuffer(std::move(message), std::move(payload));
                       reactor->Finish({static_cast<grpc::StatusCode>(status.code()),
                                        std::string(status.message())});
                     },
                 .caller = [context] { return AddressOf(context->peer()); }});
    return reactor;
  }

  Limits limits;
  std::shared_ptr<grpc::ServerCredentials> credentials;
  Doorkeeper doorkeeper;
  OpenCalls calls;
  std::vector<std::shared_ptr<grpc::Service>> services;
  std::unique_ptr<Connections> connections;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<grpc::Server> probes;
  std::unique_ptr<Acceptor> acceptor;
  int port = 0;
};

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Listen(const std::string& address,
                                                               const SecurityOptions& security,
                                                               const Limits& limits,
                                                               prometheus::Registry& registry) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  ES_RETURN_IF_ERROR(CheckSecurity(security, address));
  auto state = std::make_unique<State>(limits);
  ES_ASSIGN_OR_RETURN(state->credentials, CredentialsOf(security));
  ES_ASSIGN_OR_RETURN(state->doorkeeper, Doorkeeper::Open(security));
  ES_ASSIGN_OR_RETURN(state->acceptor, Acceptor::Listen(address, limits.connections, registry));
  state->port = state->acceptor->port();
  return std::unique_ptr<GrpcServer>(new GrpcServer(std::move(state)));
}

GrpcServer::GrpcServer(std::unique_ptr<State> state) : state_(std::move(state)) {}

GrpcServer::~GrpcServer() {
  Stop();
  if (state_->probes) state_->probes->Shutdown(std::chrono::system_clock::now());
}

absl::StatusOr<int> GrpcServer::ListenForProbes(const std::string& address) {
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  Configure({.message_bytes = 4096, .bytes_in_flight = 0}, builder);
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  state_->probes = builder.BuildAndStart();
  if (state_->probes == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot answer probes on ", address, ": is the port in use?"));
  }
  SetHealth(/*alive=*/true, /*ready=*/false);
  return port;
}

absl::Status GrpcServer::Start(Service& service, char other_byte,
                               std::function<void(Descriptor)> take_other) {
  State& state = *state_;
  grpc::ServerBuilder builder;
  Configure(state.limits, builder);
  state.services =
      NewRawServices(service.paths(), std::bind_front(&State::Carry, &state, std::ref(service)));
  for (const auto& raw : state.services) builder.RegisterService(raw.get());
  state.connections = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, state.credentials);
  state.server = builder.BuildAndStart();
  if (state.server == nullptr) return absl::UnavailableError("gRPC could not start");
  state.acceptor->Start([&state, other_byte, take_other = std::move(take_other)](
                            int listener, Descriptor connection, char first_byte) {
    if (first_byte == other_byte) return take_other(std::move(connection));
    Connections::NewConnectionParameters parameters{listener, connection.Release()};
    state.connections->HandleNewConnection(&parameters);
  });
  return absl::OkStatus();
}

void GrpcServer::SetHealth(bool alive, bool ready) {
  for (const grpc::Server* server : {state_->server.get(), state_->probes.get()}) {
    if (server == nullptr) continue;
    server->GetHealthCheckService()->SetServingStatus("", alive);
    server->GetHealthCheckService()->SetServingStatus(kShardService, ready);
  }
}

void GrpcServer::StopAccepting() { state_->acceptor.reset(); }

void GrpcServer::Stop() {
  StopAccepting();
  if (state_->server == nullptr) return;
  state_->calls.AwaitNone(kShutdownGrace);
  state_->server->Shutdown(std::chrono::system_clock::now());
  state_->server.reset();
}

int GrpcServer::port() const { return state_->port; }

Access GrpcServer::AccessOf(std::string_view authorization) const {
  return state_->doorkeeper.AccessOf(authorization);
}

}  // namespace embedshard::server
