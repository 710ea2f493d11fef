#include "server/engine/standing.h"

#include "absl/strings/str_cat.h"

namespace embedshard::server {

Standing StandingOf(const Namespace& space, const Standings& all) {
  const auto found = all.find(space);
  if (found == all.end()) return all.at(kEveryNamespace);
  if (space != kEveryNamespace) return found->second;
  Standing sum{.epoch = found->second.epoch};
  for (const auto& [name, own] : all) {
    sum.epoch += own.epoch - found->second.epoch;
    sum.loading |= own.loading;
    if (!sum.needs_restore.empty() || own.needs_restore.empty()) continue;
    sum.needs_restore =
        absl::StrCat(name.empty() ? "" : "in namespace '" + name + "', ", own.needs_restore);
  }
  return sum;
}

NamespaceInfos Encode(const Standings& standings) {
  NamespaceInfos messages;
  for (const auto& [space, own] : standings) {
    v1::NamespaceInfo& message = *messages.Add();
    message.set_space(space);
    message.set_epoch(own.epoch);
    message.set_restored(own.restored);
    message.set_needs_restore(own.needs_restore);
    message.set_loading(own.loading);
  }
  return messages;
}

Standings Decode(const NamespaceInfos& messages) {
  Standings standings = {{kEveryNamespace, {}}};
  for (const v1::NamespaceInfo& own : messages) {
    standings[own.space()] = {own.epoch(), own.restored(), own.needs_restore(), own.loading()};
  }
  return standings;
}

}  // namespace embedshard::server
