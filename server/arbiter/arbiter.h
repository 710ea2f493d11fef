#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/replica.pb.h"
#include "server/arbiter/link.h"

namespace embedshard::server {

// Keeps one shard's record, which changes only by compare-and-swap. One thread at a time may call
// it.
class Arbiter {
 public:
  virtual ~Arbiter() = default;

  // A record that has been the latest at some time. Its version is 0 if there is none.
  virtual absl::StatusOr<v1::ReplicaRecord> Read() = 0;
  // Stores `next` if the latest record has the version before. Returns that, or the record that has
  // come instead. After a failure it may have been stored, or may still be.
  virtual absl::StatusOr<v1::ReplicaRecord> Swap(const v1::ReplicaRecord& next) = 0;
};

// Keeps each version as a file in a folder that all copies share. `replica` tells their own files
// apart.
absl::StatusOr<std::unique_ptr<Arbiter>> OpenFolderArbiter(const std::string& folder, int replica);

// Keeps the record under one key of an etcd cluster, any of whose members may answer.
std::unique_ptr<Arbiter> OpenEtcdArbiter(std::vector<std::shared_ptr<Link>> members,
                                         std::string key, std::chrono::milliseconds timeout);

}  // namespace embedshard::server
