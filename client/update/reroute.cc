#include "client/update/reroute.h"

#include <string>
#include <utility>
#include <vector>

#include "wire/limits.h"

namespace embedshard::client {

void MakeFailure(const absl::Status& reason, Parts::ForShard& part) {
  part.message.set_kind(v1::PartRequest::FAIL);
  part.message.set_failure(std::string(reason.message().substr(0, wire::kMaxFailureBytes)));
  part.message.clear_update();
  part.payload = {};
  part.full_size = 0;
}

bool Reroute(Session& next, Parts& parts) {
  Parts::ForShard first = std::move(parts.shards[0]);
  first.message.clear_then_look_up();
  UpdateMessages again;
  if (parts.encode_again && first.message.kind() != v1::PartRequest::FAIL) {
    if (const absl::Status encoded = parts.encode_again(next, again); !encoded.ok()) {
      MakeFailure(encoded, first);
    }
  }
  // Without features, all shards get the same.
  if (!parts.encode_again || first.message.kind() == v1::PartRequest::FAIL) {
    parts = {std::vector(next.shard_count(), first), next.shared_from_this()};
    return false;
  }

  v1::UpdateRequest old = std::move(*first.message.mutable_update());
  first.message.clear_update();
  std::vector<float> lr(old.packed().lr().begin(), old.packed().lr().end());
  std::vector<float> scale(old.packed().gradient_scale().begin(),
                           old.packed().gradient_scale().end());
  for (const v1::TableStep& step : old.tables()) {
    lr.push_back(step.lr());
    scale.push_back(step.gradient_scale());
  }
  const std::span<const TableState* const> tables = again.tables->tables();
  for (size_t i = 0; i < std::min(tables.size(), lr.size()); ++i) {  // Any may have been altered.
    lr[i] = tables[i]->RateSince(parts.session->version(), lr[i]);
    again.may_lack_room |= tables[i]->definition().may_refuse();
  }
  for (Parts::ForShard& part : again.parts.shards) {
    SetValues(lr, scale, *part.message.mutable_update());
    part.message.MergeFrom(first.message);
  }
  parts = std::move(again.parts);
  return again.may_lack_room;
}

}  // namespace embedshard::client
