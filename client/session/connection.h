#pragma once

#include <functional>
#include <memory>
#include <type_traits>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "client/session/context.h"
#include "client/session/session.h"
#include "embedshard/client/options.h"

namespace embedshard::client {

// What a Fleet and its Tables share. It follows the fleet from one session to the next. Any thread
// may call it.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const FleetOptions& options);

  // Another to the shards that this one has now, whose calls are about all namespaces.
  absl::StatusOr<std::shared_ptr<Connection>> OpenOnEveryNamespace();

  Context& context() { return context_; }
  // The latest that it has had. Calls no shard.
  std::shared_ptr<Session> session() const;
  // That or, if it is known to be outdated, the next. `interrupted` is as in CallOptions.
  absl::StatusOr<std::shared_ptr<Session>> Current(
      const std::function<bool()>* interrupted = nullptr);
  // For calls that the shards would not refuse after a resize: asks shard 0 first, if it answers.
  std::shared_ptr<Session> Latest();

  // Calls `work` with the current session, and again with the next whenever a resize fails it.
  template <typename Work>
  std::invoke_result_t<Work, Session&> Following(Work work) {
    while (true) {
      ES_ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, Current());
      auto result = work(*session);
      if (result.ok() || !session->transport().outdated() || !absl::IsAborted(StatusOf(result))) {
        return result;
      }
    }
  }

  // Calls `check`, and again if it has refused input that an alter has since made good.
  template <typename Check>
  std::invoke_result_t<Check> Rechecking(Check check) {
    const int64_t before = context_.redefinitions();
    auto result = check();
    if (!absl::IsInvalidArgument(StatusOf(result))) return result;
    Latest();
    return context_.redefinitions() == before ? std::move(result) : check();
  }

 private:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const FleetOptions& options,
                                                          Members members);

  explicit Connection(const FleetOptions& options) : context_(options) {}

  static absl::Status StatusOf(const absl::Status& status) { return status; }
  static absl::Status StatusOf(const auto& result) { return result.status(); }

  Context context_;
  mutable Mutex mutex_;
  std::shared_ptr<Session> session_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::client
