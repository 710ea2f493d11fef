#include "server/host/server.h"

#include <chrono>
#include <exception>
#include <optional>
#include <thread>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/log/log.h"
#include "base/periodic.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "grpc/health/v1/health.pb.h"
#include "prometheus/exposer.h"
#include "server/grpc/grpc_server.h"
#include "server/lanes/lane_server.h"
#include "server/local/mailboxes.h"
#include "server/local/service_door.h"
#include "server/metrics/host_metrics.h"
#include "server/store/volume.h"

namespace embedshard::server {
namespace {

// How late a timeout may fire.
constexpr std::chrono::milliseconds kTick(100);
constexpr std::chrono::seconds kBetweenHousekeeping(2);
constexpr std::chrono::seconds kBetweenSurveys(5);
// Memory that no call has wanted for this long is given back.
constexpr std::chrono::seconds kIdleMemory(60);

std::string WithPort(const std::string& address, int port) {
  return absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
}

absl::StatusOr<std::unique_ptr<prometheus::Exposer>> ListenForScrapes(const std::string& address) {
  try {
    return std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrFormat(
        "cannot serve metrics on %s: is the port in use? Give each shard its own --metrics_listen",
        address));
  }
}

absl::StatusOr<std::unique_ptr<wire::TlsSource>> TlsOfLanes(const SecurityOptions& security) {
  if (security.tls_cert_file.empty()) return nullptr;
  return wire::TlsSource::Open(
      {security.tls_client_ca_file, security.tls_cert_file, security.tls_key_file});
}

}  // namespace

// In the order of their making, so that each outlives those that use it.
struct Server::State {
  ~State() {
    Halt();
    exposer.reset();  // A scrape reads the service.
  }

  absl::Status Listen(const Settings& settings) {
    // Reflection describes the health service, which nothing else would bring out of its library.
    std::ignore = ::grpc::health::v1::HealthCheckRequest::descriptor();
    ES_ASSIGN_OR_RETURN(
        grpc, GrpcServer::Listen(settings.listen, settings.security, settings.limits, *registry));
    address = WithPort(settings.listen, grpc->port());
    if (!settings.health_listen.empty()) {
      ES_ASSIGN_OR_RETURN(const int port, grpc->ListenForProbes(settings.health_listen));
      health_address = WithPort(settings.health_listen, port);
    }
    if (settings.metrics_listen.empty()) return absl::OkStatus();
    ES_ASSIGN_OR_RETURN(exposer, ListenForScrapes(settings.metrics_listen));
    exposer->RegisterCollectable(registry);
    metrics_address = WithPort(settings.metrics_listen, exposer->GetListeningPorts().at(0));
    return absl::OkStatus();
  }

  absl::Status Serve(const Settings& settings) {
    ServiceOptions options = settings.service;
    if (!options.checkpoint_dir.empty()) {
      ES_RETURN_IF_ERROR(CheckVolume(*options.files, options.checkpoint_dir));
    }
    host_metrics.emplace(*registry, options.checkpoint_dir);
    host_metrics->Refresh();
    options.local_key = NewRandomName();
    if (options.share_memory) {
      ES_ASSIGN_OR_RETURN(mailboxes,
                          Mailboxes::Listen(options.local_key, settings.limits.connections));
      options.mailbox_socket = mailboxes->socket_name();
    }
    ES_ASSIGN_OR_RETURN(service, Service::Start(options, *shard, *registry));
    door =
        std::make_shared<ServiceDoor>(*service, std::bind_front(&GrpcServer::AccessOf, grpc.get()));
    wire::ListDoor(options.local_key, door);
    if (mailboxes) mailboxes->Start(door);
    ES_ASSIGN_OR_RETURN(auto tls, TlsOfLanes(settings.security));
    ES_ASSIGN_OR_RETURN(lanes, LaneServer::Start(*door, *service, std::move(tls), *registry));
    ES_RETURN_IF_ERROR(grpc->Start(*service, wire::kLaneGreeting.front(),
                                   std::bind_front(&LaneServer::Add, lanes.get())));
    metrics = std::make_shared<ShardMetrics>(service->metrics());
    if (exposer) exposer->RegisterCollectable(metrics);

    const auto health = [this] {
      return std::pair(shard->health().ok(), shard->CheckCurrent(0).ok() && service->in_step());
    };
    const std::pair first = health();
    grpc->SetHealth(first.first, first.second);
    timekeeper = Every(kTick, [this, health, told = first](const auto& /*stopped*/) mutable {
      service->Expire(Clock::now());
      lanes->Expire(Clock::now());
      if (const std::pair now = health(); now != std::exchange(told, now)) {
        grpc->SetHealth(now.first, now.second);
      }
    });
    // On a thread of its own, as it may wait for the device.
    housekeeper = Every(kBetweenHousekeeping,
                        [this](const auto& /*stopped*/) { shard->Housekeep(kIdleMemory); });
    if (exposer && !options.checkpoint_dir.empty()) {
      surveyor =
          Every(kBetweenSurveys, [this](const auto& /*stopped*/) { host_metrics->Refresh(); });
    }
    return absl::OkStatus();
  }

  void Halt() {
    timekeeper = {};
    housekeeper = {};
    if (door == nullptr || !door->open()) return;
    grpc->SetHealth(shard->health().ok(), /*ready=*/false);
    service->Drain();
    door->Close();
    mailboxes.reset();
    grpc->StopAccepting();
    lanes.reset();
    grpc->Stop();
  }

  const std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  std::unique_ptr<GrpcServer> grpc;
  std::unique_ptr<prometheus::Exposer> exposer;
  std::string address;
  std::string metrics_address;
  std::string health_address;
  std::optional<HostMetrics> host_metrics;
  std::unique_ptr<Shard> shard;
  std::unique_ptr<Service> service;
  std::shared_ptr<ShardMetrics> metrics;
  std::shared_ptr<ServiceDoor> door;
  std::unique_ptr<Mailboxes> mailboxes;
  std::unique_ptr<LaneServer> lanes;
  std::jthread timekeeper;
  std::jthread housekeeper;
  std::jthread surveyor;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(
    const Settings& settings, std::function<void(const absl::Status&)> on_failure) {
  auto state = std::make_unique<State>();
  ES_RETURN_IF_ERROR(state->Listen(settings));
  ES_ASSIGN_OR_RETURN(auto backend, kernels::OpenBackend(settings.device, settings.cpu_threads));
  Log(Level::kInfo, absl::StrFormat("shard %d of %d: --device=%s is %s (%s)", settings.id.index,
                                    settings.id.count, settings.device, backend->device(),
                                    backend->description()));
  state->shard = std::make_unique<Shard>(settings.id, std::move(backend), settings.limits,
                                         std::move(on_failure));
  ES_RETURN_IF_ERROR(state->Serve(settings));
  return std::unique_ptr<Server>(new Server(std::move(state)));
}

Server::Server(std::unique_ptr<State> state) : state_(std::move(state)) {}
Server::~Server() = default;

const std::string& Server::address() const { return state_->address; }
const std::string& Server::metrics_address() const { return state_->metrics_address; }
const std::string& Server::health_address() const { return state_->health_address; }
std::string Server::device() const { return state_->shard->backend().device(); }

absl::Status Server::Stop() {
  state_->Halt();
  ES_RETURN_IF_ERROR(state_->shard->health());
  return state_->service->SaveState();
}

}  // namespace embedshard::server
