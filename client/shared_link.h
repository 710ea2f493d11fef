#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "absl/base/thread_annotations.h"
#include "client/workspace.h"
#include "kernels/block_pool.h"
#include "proto/stopwatch.h"

namespace embedshard::client {

// The buffers that one shard on this host has handed to this client. Any thread may call it.
class SharedLink {
 public:
  // Null if the socket is not on this host, or is not to be trusted.
  static std::shared_ptr<SharedLink> Connect(const std::string& socket,
                                             const std::string& gpu_uuid);

  // False once the shard has gone. Its buffers stay readable.
  bool alive() const;
  // True if the shard's kernels work on the same memory as the workspace's.
  bool SameDevice(Workspace& workspace) const;

  // Null if the shard cannot reach this workspace's memory, or refuses.
  kernels::Loan Borrow(Workspace& workspace, int64_t bytes);
  // Frees the buffers that are not in use.
  void Trim();

 private:
  class Socket;

  SharedLink(std::shared_ptr<Socket> socket, std::string gpu_uuid)
      : socket_(std::move(socket)), gpu_uuid_(std::move(gpu_uuid)) {}

  const std::shared_ptr<Socket> socket_;
  const std::string gpu_uuid_;
  std::mutex mutex_;
  std::map<Workspace*, kernels::BlockPool> pools_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point refused_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::client
