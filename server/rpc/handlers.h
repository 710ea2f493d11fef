#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "embedshard/v1/shard.pb.h"
#include "server/checkpoint/checkpointers.h"
#include "server/request/call.h"
#include "server/request/packings.h"
#include "server/request/tickets.h"
#include "server/resizing/resizer.h"
#include "server/state/shard_state.h"

namespace embedshard::server {

// How to reach the shard without gRPC. shard.proto's ShardInfo says more.
struct LocalWays {
  std::string mailbox_socket;
  uint64_t key = 0;
};

// What each RPC of the Shard service does. Any thread may call it. None waits for a trainer.
class Handlers {
 public:
  // Runs a task on another thread. False if the shard is stopping, and will not.
  using Later = std::function<bool(std::function<void()>)>;

  Handlers(const CallResources& resources, Tickets& tickets, ShardState& state,
           Checkpointers& checkpointers, const Resizer& resizer, LocalWays local, Later later)
      : resources_(resources),
        shard_(resources.shard),
        tickets_(tickets),
        state_(state),
        checkpointers_(checkpointers),
        resizer_(resizer),
        local_(std::move(local)),
        later_(std::move(later)) {}

  absl::Status Handle(v1::GetShardInfoRequest& request, v1::ShardInfo& reply, Call& call);
  absl::Status Handle(v1::JoinFleetRequest& request, v1::JoinFleetResponse& reply, Call& call);
  absl::Status Handle(v1::CreateTableRequest& request, v1::TableInfo& reply, Call& call);
  absl::Status Handle(v1::DescribeTableRequest& request, v1::TableInfo& reply, Call& call);
  absl::Status Handle(v1::ListTablesRequest& request, v1::ListTablesResponse& reply, Call& call);
  absl::Status Handle(v1::DropTableRequest& request, v1::DropTableResponse& reply, Call& call);
  absl::Status Handle(v1::LookupRequest& request, v1::LookupResponse& reply, Call& call);
  absl::Status Handle(v1::UpdateRequest& request, v1::UpdateResponse& reply, Call& call);
  absl::Status Handle(v1::OpenWriterRequest& request, v1::OpenWriterResponse& reply, Call& call);
  absl::Status Handle(v1::CloseWriterRequest& request, v1::CloseWriterResponse& reply, Call& call);
  absl::Status Handle(v1::HealRequest& request, v1::HealResponse& reply, Call& call);
  absl::Status Handle(v1::ReadRowsRequest& request, v1::ReadRowsResponse& reply, Call& call);
  absl::Status Handle(v1::WriteRowsRequest& request, v1::WriteRowsResponse& reply, Call& call);
  absl::Status Handle(v1::ListIdsRequest& request, v1::ListIdsResponse& reply, Call& call);
  absl::Status Handle(v1::UploadRequest& request, v1::UploadResponse& reply, Call& call);
  absl::Status Handle(v1::DownloadRequest& request, v1::DownloadResponse& reply, Call& call);

  // Unless this fails, the call is finished by whichever thread learns the part's outcome.
  absl::Status Park(v1::PartRequest& request, const std::shared_ptr<Call>& call);
  int64_t waiting_parts() const { return waiting_parts_; }

 private:
  absl::Status LookUp(LookupOp op, v1::LookupResponse& reply, Call& call);
  // Finishes a part's call, with the rows of the lookup that is held under this ticket if it can.
  void FinishWithRows(uint64_t held, v1::PartResponse reply, Call& call);

  const CallResources& resources_;
  Shard& shard_;
  Tickets& tickets_;
  ShardState& state_;
  Checkpointers& checkpointers_;
  const Resizer& resizer_;
  const LocalWays local_;
  const Later later_;
  Packings packings_{shard_};
  std::atomic<int64_t> waiting_parts_ = 0;
};

}  // namespace embedshard::server
