// Rows as they travel from one shard to another: resize.proto's PutRowsRequest.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/resize.pb.h"
#include "server/state/shard_state.h"
#include "server/storage/listing.h"
#include "wire/tensor_codec.h"

namespace embedshard::server {

// One call's worth.
struct Parcel {
  int32_t shard = 0;
  v1::PutRowsRequest request;  // With only its pieces.
  wire::Payload payload;
};

// Deals ids out to the partitions of the next layout, and fills parcels for those partitions'
// shards. Only the holder of the device may call it.
class Packer {
 public:
  enum class Kind : uint8_t { kRows, kGone, kCandidates };

  explicit Packer(int64_t parcel_bytes) : parcel_bytes_(parcel_bytes) {}

  // With kGone, the listing has only ids.
  void Add(TablePartition& from, const TableLayout& next, const Listing& listing, Kind kind);
  // Enqueues the copies. The payloads are whole once the work is done.
  absl::StatusOr<std::vector<Parcel>> Finish(wire::Work& work);

 private:
  struct Piece {
    TablePartition* from;
    Listing listing;  // Its ids have become rows.
    Kind kind;
  };
  struct Draft {
    Parcel parcel;
    wire::PayloadLayout layout;
    std::vector<Piece> pieces;
  };

  void Add(Piece piece, const TableLayout& next, int32_t partition, int64_t bytes);
  static absl::Status Fill(Draft& draft, wire::Work& work);

  const int64_t parcel_bytes_;
  std::vector<Draft> drafts_;
  std::map<int32_t, size_t> open_;  // The latest draft for each shard.
};

// Validates the pieces, and puts them into the partitions that are arriving.
absl::Status Unpack(const v1::PutRowsRequest& request, const wire::Payload& payload,
                    ShardState& state);

}  // namespace embedshard::server
