#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "client/carriers/shared/sharing_offer.h"
#include "kernels/backend.h"
#include "kernels/block_pool.h"
#include "wire/local/mailbox.h"

namespace embedshard::client {

// The buffers and mailboxes that one shard on this host has handed to this client. Any thread may
// call it.
class SharedLink {
 public:
  // Null if the socket is not on this host, or is not to be trusted.
  static std::shared_ptr<SharedLink> Connect(const SharingOffer& offer);

  // False once the shard has gone. Its buffers stay readable.
  bool alive() const;
  // True if the shard's kernels work on the same memory as this back end's.
  bool SameDevice(kernels::Backend& backend) const;

  // Null if the shard refuses. For a GPU that is not the shard's, it is pinned host memory.
  kernels::Loan Borrow(kernels::Backend& backend, int64_t bytes);
  // Frees the buffers that are not in use.
  void Trim();

  // Null if the shard gives none. Return one only between calls.
  std::unique_ptr<wire::Mailbox> TakeMailbox();
  void ReturnMailbox(std::unique_ptr<wire::Mailbox> mailbox);

 private:
  class Socket;

  SharedLink(std::shared_ptr<Socket> socket, SharingOffer offer);

  const std::shared_ptr<Socket> socket_;
  const SharingOffer offer_;
  const bool shares_gpu_memory_;
  Mutex mutex_;
  std::map<kernels::Backend*, kernels::BlockPool> pools_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point refused_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point mailbox_refused_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<wire::Mailbox>> mailboxes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::client
