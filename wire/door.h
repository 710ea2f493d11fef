// The way into a shard for calls that do not come by gRPC: from its own process, or by mailbox.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/jagged.h"
#include "wire/payload.h"

namespace embedshard::wire {

// What a client in the shard's process, and on its device, gives it in place of copies.
struct Handover {
  Payload request;
  Payload reply;  // Room for it. The last tensor need not be padded.
  // With a packed lookup whose request is `checked`: what the check has found of each key.
  std::shared_ptr<const std::vector<kernels::KeySummary>> summaries;
  // And the id_limits that it had, as a restore may have made a table smaller since.
  std::shared_ptr<const std::vector<int64_t>> id_limits;
  // If set, a lookup's reply is written, or a part's payload is read, in the order of this stream,
  // perhaps after the call has ended.
  std::optional<uintptr_t> stream;
};

// Is called once, on any thread, with the serialized reply and its payload field. It must be quick.
using Finish = std::function<void(const absl::Status&, std::string, HostBytes)>;

struct LocalCall {
  std::string path;
  std::string authorization;
  std::string message;  // Serialized, up to the bytes of its payload field.
  HostBytes payload;
  std::optional<Handover> handover;
  std::function<bool()> cancelled;
  Finish finish;
  bool from_other_process = false;
};

// Any thread may call it.
class Door {
 public:
  virtual ~Door() = default;

  virtual const std::string& device() const = 0;  // As Backend::device.
  virtual bool open() const = 0;                  // If not, calls are UNAVAILABLE.
  virtual void Enter(LocalCall call) = 0;         // May run the call, and finish it.
};

// The doors of this process's shards, by ShardInfo's `local_key`.
void ListDoor(uint64_t key, const std::shared_ptr<Door>& door);
std::shared_ptr<Door> FindDoor(uint64_t key);  // Null if there is none.

}  // namespace embedshard::wire
