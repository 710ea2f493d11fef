#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "kernels/backend.h"
#include "kernels/block_pool.h"

namespace embedshard::client {

// The buffers that one shard on this host has handed to this client. Any thread may call it.
class SharedLink {
 public:
  // Null if the socket is not on this host, or is not to be trusted.
  static std::shared_ptr<SharedLink> Connect(const std::string& socket,
                                             const std::string& gpu_uuid);

  // False once the shard has gone. Its buffers stay readable.
  bool alive() const;
  // True if the shard's kernels work on the same memory as this back end's.
  bool SameDevice(kernels::Backend& backend) const;

  // Null if the shard cannot reach this back end's memory, or refuses.
  kernels::Loan Borrow(kernels::Backend& backend, int64_t bytes);
  // Frees the buffers that are not in use.
  void Trim();

 private:
  class Socket;

  SharedLink(std::shared_ptr<Socket> socket, std::string gpu_uuid)
      : socket_(std::move(socket)), gpu_uuid_(std::move(gpu_uuid)) {}

  const std::shared_ptr<Socket> socket_;
  const std::string gpu_uuid_;
  Mutex mutex_;
  std::map<kernels::Backend*, kernels::BlockPool> pools_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point refused_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::client
