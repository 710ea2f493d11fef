#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "embedshard/v1/shard.pb.h"
#include "table/namespace.h"

namespace embedshard::server {

// Whether a namespace's rows are the ones that its clients think. shard.proto's ShardInfo says
// more.
struct Standing {
  uint64_t epoch = 0;
  bool restored = false;
  std::string needs_restore;
  bool loading = false;
};

// That of kEveryNamespace is always there, and stands for those that are not listed.
using Standings = std::map<Namespace, Standing>;
using NamespaceInfos = google::protobuf::RepeatedPtrField<v1::NamespaceInfo>;

// For kEveryNamespace, it has any one's loss, and an epoch that changes when any one's does.
Standing StandingOf(const Namespace& space, const Standings& all);

NamespaceInfos Encode(const Standings& standings);
Standings Decode(const NamespaceInfos& messages);

}  // namespace embedshard::server
