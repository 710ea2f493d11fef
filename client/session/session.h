#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "client/session/context.h"
#include "client/session/table_state.h"
#include "client/transport/transport.h"
#include "embedshard/client/options.h"
#include "embedshard/client/shard_status.h"
#include "embedshard/v1/table.pb.h"
#include "table/layout.h"
#include "wire/limits.h"

namespace embedshard::client {

struct Members;

using SharedLayout = std::shared_ptr<const TableLayout>;

// The shards of a fleet from one resize to the next, and where its tables are. Any thread may call
// it. Its transport is in the order of the shards.
class Session : public std::enable_shared_from_this<Session> {
 public:
  // The context must outlive it. `before` is the session that a resize has ended, if there is one.
  // `interrupted` is as in CallOptions.
  static absl::StatusOr<std::shared_ptr<Session>> Open(Context& context, Members members,
                                                       const Session* before,
                                                       const std::function<bool()>* interrupted);

  Context& context() const { return context_; }
  const FleetOptions& options() const { return context_.options(); }
  Transport& transport() const { return *transport_; }
  int shard_count() const { return transport_->size(); }
  // Of the layout. 0 if the shards know only the fixed one.
  int64_t version() const { return transport_->version(); }

  // The same object for as long as the table's layout stays the same.
  SharedLayout LayoutOf(const TableState& table) const;
  v1::TableRef RefOf(const TableState& table) const;
  absl::Status NoteLayout(const v1::TableInfo& info);

  // The least of the shards' limits.
  int64_t max_message_bytes() const { return max_message_bytes_; }
  wire::UpdateSize max_update() const { return max_update_; }
  // RESOURCE_EXHAUSTED if the shard would refuse a request, or its reply, of this size.
  absl::Status CheckSize(int shard, int64_t bytes, const char* what) const;

  // Learns which epoch the shards are in. Without `restores`, it takes up only the restarts of
  // shards that have never been restored, whose losses the tables' instances show.
  // That is for callers that change the fleet, so it also gives the fleet's name to shards that
  // lack it. FAILED_PRECONDITION if an address is no longer the shard that it was.
  absl::Status Refresh(bool restores);
  // DATA_LOSS if, when last asked, the shards did not hold the rows of one fleet.
  absl::Status CheckWhole() const;
  // That, and waits for the steps that have been begun.
  absl::Status CatchUp() const;

  // True if every shard holds an update before any applies it.
  bool holds_updates() const { return holds_updates_; }
  bool takes_rides() const { return takes_rides_; }
  // True if the client's token could only look up when the shards were last asked. Calls that it
  // can do without are then left out, as a refusal would raise an alert.
  bool only_reads() const { return only_reads_; }
  // As in Context.
  bool BytesCost(Workspace& workspace) const;
  // True if a packed batch in this workspace can go to the shard as it is.
  bool SendsPacked(Workspace& workspace) const;

  // With the usual patience. `method` is as in "Shard/Lookup".
  CallOptions OptionsFor(const char* method, Workspace* workspace = nullptr) const;

  // A request that the shards refuse once the fleet has been resized.
  template <typename Request>
  Request NewRequest() const {
    Request request;
    request.set_layout_version(version());
    return request;
  }

  template <typename Reply>
  std::vector<absl::StatusOr<Reply>> Call(const char* method, const Requests& requests) const {
    return transport_->Ask<Reply>(OptionsFor(method), requests);
  }

  template <typename Reply>
  std::vector<absl::StatusOr<Reply>> Broadcast(const char* method,
                                               const google::protobuf::MessageLite& request) const {
    return Call<Reply>(method, Requests(shard_count(), &request));
  }

  template <typename Reply>
  absl::StatusOr<Reply> CallOne(int shard, const char* method,
                                const google::protobuf::MessageLite& request) const {
    Requests requests(shard_count(), nullptr);
    requests[shard] = &request;
    return std::move(Call<Reply>(method, requests)[shard]);
  }

 private:
  Session(Context& context, std::unique_ptr<Transport> transport)
      : context_(context), transport_(std::move(transport)) {}

  // `before` is what the client expected when it asked the shards.
  void TakeUp(const std::vector<ShardStatus>& shards, std::span<const Expectation> before,
              bool restores);
  absl::Status JoinFleet(const std::vector<ShardStatus>& shards) const;
  absl::Status LoadLayouts(const std::function<bool()>* interrupted);

  Context& context_;
  const std::unique_ptr<Transport> transport_;
  int64_t max_message_bytes_ = INT64_MAX;
  wire::UpdateSize max_update_{INT64_MAX, INT64_MAX};
  bool takes_packed_ = false;
  bool takes_rides_ = false;
  bool holds_updates_ = false;
  std::atomic<bool> only_reads_ = false;
  std::atomic<bool> all_whole_ = true;  // No table has several partitions.

  mutable Mutex mutex_;
  absl::Status whole_ ABSL_GUARDED_BY(mutex_);
  mutable std::map<uint64_t, SharedLayout> layouts_ ABSL_GUARDED_BY(mutex_);  // By instance.
};

}  // namespace embedshard::client
