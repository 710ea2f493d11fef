// embedshard-server: one shard of a fleet's embedding tables.

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "base/log/log.h"
#include "base/status_macros.h"
#include "server/flags/flags.h"
#include "server/grpc/grpc_log.h"
#include "server/host/server.h"
#include "server/peers/peers.h"

namespace embedshard::server {
namespace {

constexpr timespec kBetweenLooksAtParent{.tv_nsec = 100'000'000};

// Polls the parent, as the signal that the kernel can send comes when the parent's *thread* ends.
void AwaitStop(const sigset_t& stop_signals, pid_t parent) {
  while (sigtimedwait(&stop_signals, nullptr, &kBetweenLooksAtParent) < 0) {
    if (parent == 0 || getppid() == parent) continue;
    Log(Level::kInfo, absl::StrCat("process ", parent, " is not the parent any more"));
    return;
  }
}

// Runs until one of `stop_signals`, which the caller has blocked, or until the device fails, and
// then ends the process. Returns only if the shard cannot start.
absl::Status Serve(Settings settings, const sigset_t& stop_signals) {
  const auto stop = [](const absl::Status& /*failure*/) { kill(getpid(), SIGTERM); };
  ForwardGrpcLog();
  if (!settings.peers.peers.empty()) {
    ES_ASSIGN_OR_RETURN(settings.service.replicas, OpenPeers(settings.peers, settings.id));
    settings.service.replicas->on_failure = stop;
  }
  settings.service.dial = DialShards(settings.peers, settings.security.token_file);
  ES_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(settings, stop));
  const std::string& health = server->health_address();
  absl::PrintF("ready listen=%s metrics_listen=%s device=%s%s\n", server->address(),
               server->metrics_address(), server->device(),
               health.empty() ? "" : " health_listen=" + health);
  std::fflush(stdout);

  AwaitStop(stop_signals, settings.parent_pid);
  Log(Level::kInfo, "stopping");
  const absl::Status status = server->Stop();
  // Nothing is left to do, and stopping the metrics' threads takes seconds.
  if (!status.ok()) Log(Level::kCritical, "", status);
  std::quick_exit(status.ok() ? 0 : 1);
}

// By default glibc returns large blocks to the system, and gRPC then faults in the pages of each
// message again. M_TOP_PAD is left alone, as a large one stops threads' arenas from shrinking.
void KeepFreedMemory() {
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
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
  server::KeepFreedMemory();
  server::AllowAllDescriptors();

  const absl::StatusOr<server::Settings> settings = server::ParseFlags(argc, argv);
  embedshard::Log(embedshard::Level::kCritical, "",
                  settings.ok() ? server::Serve(*settings, stop_signals) : settings.status());
  return 1;
}
