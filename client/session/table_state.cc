#include "client/session/table_state.h"

#include "embedshard/client/table.h"

namespace embedshard {

// Not with Table's other methods, because the rooms below the API call it.
const TableDefinition& Table::definition() const { return state_->definition(); }

namespace client {

TableState::TableState(std::shared_ptr<Connection> owner, const TableDefinition& definition,
                       uint64_t name, std::optional<float> lr)
    : connection(std::move(owner)),
      instance(name),
      editions_{{0, definition, definition.optimizer.lr}} {
  if (lr) editions_[0].own.optimizer.lr = *lr;
  latest_ = &editions_[0].own;
}

bool TableState::Redefine(const TableDefinition& definition, int64_t version) {
  const MutexLock lock(mutex_);
  const Edition& last = editions_.back();
  Edition next{version, definition, definition.optimizer.lr};
  if (next.fleet_lr == last.fleet_lr && definition.optimizer.kind == last.own.optimizer.kind) {
    next.own.optimizer.lr = last.own.optimizer.lr;
  }
  if (next.own == last.own && next.fleet_lr == last.fleet_lr) return false;
  latest_ = &editions_.emplace_back(std::move(next)).own;
  return true;
}

float TableState::RateSince(int64_t version, float lr) const {
  const MutexLock lock(mutex_);
  float then = 0;
  for (const Edition& edition : editions_) {
    if (edition.since <= version) then = edition.own.optimizer.lr;
  }
  return lr == then ? editions_.back().own.optimizer.lr : lr;
}

}  // namespace client

}  // namespace embedshard
