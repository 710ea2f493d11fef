#include "client/in_process/start.h"

#include <utility>

#include "base/log/log.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "client/transport/fork.h"
#include "server/peers/peers.h"

namespace embedshard {

class InProcessShard::State {
 public:
  explicit State(std::unique_ptr<server::Server> server)
      : address(server->address()),
        metrics_address(server->metrics_address()),
        server_(std::move(server)) {}

  ~State() {
    const MutexLock lock(mutex_);
    if (server_ == nullptr) return;
    const absl::Status status = server_->Stop();
    if (!status.ok()) Log(Level::kError, "the shard could not save its tables", status);
  }

  absl::Status Stop() {
    ES_RETURN_IF_ERROR(client::CheckNotForked());
    const MutexLock lock(mutex_);
    if (server_ != nullptr) stopped_ = std::exchange(server_, nullptr)->Stop();
    return stopped_;
  }

  const std::string address;
  const std::string metrics_address;

 private:
  Mutex mutex_;
  std::unique_ptr<server::Server> server_ ABSL_GUARDED_BY(mutex_);
  absl::Status stopped_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<InProcessShard> StartInProcess(const server::Settings& settings) {
  ES_RETURN_IF_ERROR(client::ClaimProcess());
  QuietenLog();
  // Every later call fails with the same error, so the program hears of it.
  const auto on_failure = [](const absl::Status& failure) { Log(Level::kCritical, "", failure); };
  server::Settings own = settings;
  own.service.dial = server::DialShards(settings.peers, settings.security.token_file);
  ES_ASSIGN_OR_RETURN(auto server, server::Server::Start(own, on_failure));
  using State = InProcessShard::State;
  return InProcessShard(
      std::shared_ptr<State>(new State(std::move(server)), client::DeleteUnlessForked<State>));
}

absl::StatusOr<InProcessShard> InProcessShard::Start(const InProcessOptions& options) {
  return StartInProcess(
      {.listen = options.listen,
       .metrics_listen = options.metrics_listen,
       .device = options.device,
       .cpu_threads = options.cpu_threads,
       .service = {.share_memory = true, .checkpoint_dir = options.checkpoint_dir}});
}

const std::string& InProcessShard::address() const { return state_->address; }
const std::string& InProcessShard::metrics_address() const { return state_->metrics_address; }
absl::Status InProcessShard::Stop() const { return state_->Stop(); }

}  // namespace embedshard
