#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "embedshard/v1/shard.pb.h"
#include "server/engine/shard.h"

namespace embedshard::server {

// A v1::Packing that has been validated, with its tables found.
struct Packing {
  struct Member {
    int32_t table = 0;
    int32_t key = 0;
    Pooling pooling = Pooling::kNone;
    int64_t dim = 0;
  };

  v1::Packing message;
  int64_t drops = 0;  // Shard::drops, before the tables were found.
  std::vector<std::shared_ptr<TablePartition>> tables;
  std::vector<Member> features;
  int32_t least_keys = 0;
  int64_t width = 0;  // Of the output.
  bool pooled = false;
  bool all_sums = true;
};

// The packings that clients have sent. Those longest unused make room. Any thread may call it.
class Packings {
 public:
  explicit Packings(const Shard& shard) : shard_(shard) {}

  // The one that the message defines, or names. OUT_OF_RANGE if that is unknown.
  absl::StatusOr<std::shared_ptr<const Packing>> Get(const v1::PackedFeatures& message);

 private:
  struct Entry {
    uint64_t name;
    std::shared_ptr<const Packing> packing;
  };
  using Entries = std::list<Entry>;

  std::shared_ptr<const Packing> Find(uint64_t name);
  void Keep(uint64_t name, std::shared_ptr<const Packing> packing);
  void Remove(Entries::iterator entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Shard& shard_;
  Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Longest unused first.
  std::unordered_map<uint64_t, Entries::iterator> by_name_ ABSL_GUARDED_BY(mutex_);
  size_t features_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace embedshard::server
