#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "base/mutex.h"
#include "kernels/block_pool.h"

namespace embedshard::server {

// Hands buffers to clients on this host, as sharing.proto describes. They hold only payloads. Any
// thread may call it, and the back end must outlive it.
class SharedBuffers {
 public:
  static absl::StatusOr<std::unique_ptr<SharedBuffers>> Start(kernels::Backend& backend,
                                                              int64_t most_bytes,
                                                              int64_t most_clients);
  ~SharedBuffers();

  const std::string& socket_name() const { return name_; }
  int64_t bytes() const { return *bytes_; }

  // Null unless a client holds a buffer of this name. The loan keeps it, even if the client dies.
  kernels::Loan Find(uint64_t name) const;

 private:
  struct Held {
    int client;
    kernels::Loan buffer;
  };

  SharedBuffers(kernels::Backend& backend, int64_t most_bytes, int64_t most_clients);

  void Serve();
  // False once the client has gone, or has broken the protocol.
  bool Answer(const Descriptor& client);
  absl::StatusOr<kernels::Loan> Allocate(int64_t bytes, bool on_gpu, Descriptor& memory);
  // A name of 0 means all.
  void Release(int client, uint64_t name);

  kernels::Backend& backend_;
  const int64_t most_bytes_;
  const int64_t most_clients_;
  const std::string name_;
  const Descriptor listener_;
  const Descriptor stop_;
  const std::shared_ptr<std::atomic<int64_t>> bytes_ = std::make_shared<std::atomic<int64_t>>(0);
  mutable Mutex mutex_;
  std::map<uint64_t, Held> buffers_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace embedshard::server
