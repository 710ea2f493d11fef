#include "client/session/connection.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "client/session/members.h"
#include "client/transport/fork.h"
#include "table/namespace.h"
#include "wire/checkpoint_name.h"

namespace embedshard::client {

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const FleetOptions& options) {
  ES_RETURN_IF_ERROR(CheckNamespace(options.space));
  ES_ASSIGN_OR_RETURN(Members members, FindMembers(options));
  return Open(options, std::move(members));
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::OpenOnEveryNamespace() {
  const std::shared_ptr<Session> own = Latest();
  std::vector<std::string> addresses;
  addresses.reserve(own->shard_count());
  for (int i = 0; i < own->shard_count(); ++i) addresses.push_back(own->transport().address(i));
  FleetOptions options = context_.options();
  options.space = Namespace(kEveryNamespace);
  FleetOptions present = options;
  present.addresses = absl::StrJoin(addresses, ",");
  present.connect_timeout = std::max(options.connect_timeout, options.retry_timeout);
  ES_ASSIGN_OR_RETURN(Members members, FindMembers(present));
  return Open(options, std::move(members));
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const FleetOptions& options,
                                                             Members members) {
  std::shared_ptr<Connection> self(new Connection(options), DeleteUnlessForked<Connection>);
  const MutexLock lock(self->mutex_);
  ES_ASSIGN_OR_RETURN(self->session_,
                      Session::Open(self->context_, std::move(members), nullptr, nullptr));
  return self;
}

std::shared_ptr<Session> Connection::session() const {
  if (!CheckNotForked().ok()) return ABSL_TS_UNCHECKED_READ(session_);  // No other thread is left.
  const MutexLock lock(mutex_);
  return session_;
}

absl::StatusOr<std::shared_ptr<Session>> Connection::Current(
    const std::function<bool()>* interrupted) {
  while (true) {
    std::shared_ptr<Session> old = session();
    if (!old->transport().outdated()) return old;
    ES_ASSIGN_OR_RETURN(Members members,
                        FollowMembers(old->transport(), context_.options(), interrupted));
    ES_ASSIGN_OR_RETURN(std::shared_ptr<Session> next,
                        Session::Open(context_, std::move(members), old.get(), interrupted));
    const MutexLock lock(mutex_);
    if (session_ == old) session_.swap(next);  // Unless another thread has been quicker.
  }
}

std::shared_ptr<Session> Connection::Latest() {
  std::shared_ptr<Session> known = session();
  return known->transport().LookForResize() ? Current().value_or(known) : known;
}

}  // namespace embedshard::client
