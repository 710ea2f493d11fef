#include "table/definition.h"

namespace embedshard {

const char* NameOf(DType dtype) {
  if (dtype == DType::kFloat32) return "float32";
  return dtype == DType::kFloat16 ? "float16" : "bfloat16";
}

const char* NameOf(Sharding sharding) {
  if (sharding == Sharding::kAuto) return "auto";
  return sharding == Sharding::kRows ? "rows" : "table";
}

const char* NameOf(WhenFull when_full) {
  if (when_full == WhenFull::kRefuse) return "refuse";
  return when_full == WhenFull::kEvictLeastRecent ? "evict_least_recent" : "evict_least_frequent";
}

const char* NameOf(Optimizer::Decay decay) {
  if (decay == Optimizer::Decay::kNone) return "none";
  return decay == Optimizer::Decay::kL2 ? "l2" : "decoupled";
}

}  // namespace embedshard
