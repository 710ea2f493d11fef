// embedshard-server: one shard of a fleet's embedding tables.

#include <sys/resource.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <exception>
#include <memory>
#include <string>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "base/allocator.h"
#include "base/log/log.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "prometheus/exposer.h"
#include "server/flags.h"
#include "server/grpc/grpc_server.h"
#include "server/metrics/shard_metrics.h"

namespace embedshard::server {
namespace {

// How late a timeout may fire.
constexpr timespec kTick{.tv_nsec = 100'000'000};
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

// On a thread of its own, as it may wait for the device.
void Housekeep(const std::stop_token& stop, Shard& shard) {
  Mutex mutex;
  MutexLock lock(mutex);
  std::condition_variable_any never;
  while (
      !never.wait_for(lock, stop, std::chrono::seconds(2), [&] { return stop.stop_requested(); })) {
    shard.Housekeep(kIdleMemory);
  }
}

// Polls the parent, as the signal that the kernel can send comes when the parent's *thread* ends.
void RunUntilStopped(const sigset_t& stop_signals, pid_t parent, Service& service,
                     GrpcServer& grpc_server) {
  const std::jthread housekeeper(Housekeep, std::ref(service.shard()));
  bool ready = service.shard().CheckCurrent(0).ok();
  while (sigtimedwait(&stop_signals, nullptr, &kTick) < 0) {
    if (parent != 0 && getppid() != parent) {
      Log(Level::kInfo, absl::StrCat("process ", parent, " is not the parent any more"));
      return;
    }
    service.Expire(Clock::now());
    if (ready != service.shard().CheckCurrent(0).ok()) {
      ready = !ready;
      grpc_server.SetHealth(service.shard().health().ok(), ready);
    }
  }
}

// Runs until one of `stop_signals`, which the caller has blocked, or until the device fails, and
// then ends the process. Returns only if the shard cannot start.
absl::Status Serve(const Settings& settings, const sigset_t& stop_signals) {
  const auto registry = std::make_shared<prometheus::Registry>();
  ES_ASSIGN_OR_RETURN(
      const std::unique_ptr<GrpcServer> grpc_server,
      GrpcServer::Listen(settings.listen, settings.security, settings.limits, *registry));
  std::string more_fields;
  if (!settings.health_listen.empty()) {
    ES_ASSIGN_OR_RETURN(const int port, grpc_server->ListenForProbes(settings.health_listen));
    more_fields = " health_listen=" + WithPort(settings.health_listen, port);
  }
  std::unique_ptr<prometheus::Exposer> exposer;
  if (!settings.metrics_listen.empty()) {
    ES_ASSIGN_OR_RETURN(exposer, ListenForScrapes(settings.metrics_listen));
    exposer->RegisterCollectable(registry);
  }

  ES_ASSIGN_OR_RETURN(auto backend, kernels::OpenBackend(settings.device, settings.cpu_threads));
  Log(Level::kInfo, absl::StrFormat("shard %d of %d: --device=%s is %s (%s)", settings.id.index,
                                    settings.id.count, settings.device, backend->device(),
                                    backend->description()));
  Shard shard(settings.id, std::move(backend), settings.limits,
              [](const absl::Status&) { kill(getpid(), SIGTERM); });
  ES_ASSIGN_OR_RETURN(const std::unique_ptr<Service> service,
                      Service::Start(settings.service, shard, *registry));
  ES_RETURN_IF_ERROR(grpc_server->Start(*service));
  const auto shard_metrics = std::make_shared<ShardMetrics>(service->metrics());
  if (exposer) exposer->RegisterCollectable(shard_metrics);
  grpc_server->SetHealth(/*alive=*/true, shard.CheckCurrent(0).ok());
  absl::PrintF("ready listen=%s metrics_listen=%s device=%s%s\n",
               WithPort(settings.listen, grpc_server->port()),
               exposer ? WithPort(settings.metrics_listen, exposer->GetListeningPorts().at(0)) : "",
               shard.backend().device(), more_fields);
  std::fflush(stdout);

  RunUntilStopped(stop_signals, settings.parent_pid, *service, *grpc_server);
  Log(Level::kInfo, "stopping");
  grpc_server->SetHealth(shard.health().ok(), /*ready=*/false);
  service->Drain();
  grpc_server->Stop();
  const absl::Status status = shard.health().ok() ? service->SaveState() : shard.health();
  // Nothing is left to do, and stopping the metrics' threads takes seconds.
  if (!status.ok()) Log(Level::kCritical, "", status);
  std::quick_exit(status.ok() ? 0 : 1);
}

// Each connection takes a descriptor, and the usual soft limit is 1,024.
void AllowAllDescriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace
}  // namespace embedshard::server

int main(int argc, char** argv) {
  namespace server = embedshard::server;
  // By default CUDA loads a kernel at its first launch, which on a full GPU would fail an update
  // half way. The environment may still say otherwise.
  setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/0);
  // Before any thread starts, so that all inherit the mask.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  for (const int number : {SIGINT, SIGTERM, SIGQUIT, SIGXCPU, SIGPWR}) {
    sigaddset(&stop_signals, number);
  }
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  // Terminals, log rotators and batch schedulers send these, and each would end the process with no
  // save. Without SIGXFSZ, a file that is too large is an error, as a full disk is.
  for (const int number : {SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGPIPE, SIGXFSZ}) {
    std::signal(number, SIG_IGN);
  }
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  embedshard::KeepFreedMemory();
  server::AllowAllDescriptors();

  const absl::StatusOr<server::Settings> settings = server::ParseFlags(argc, argv);
  embedshard::Log(embedshard::Level::kCritical, "",
                  settings.ok() ? server::Serve(*settings, stop_signals) : settings.status());
  return 1;
}
