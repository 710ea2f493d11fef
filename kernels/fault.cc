#include "kernels/fault.h"

#include <algorithm>
#include <bit>
#include <string>

#include "absl/strings/str_format.h"

namespace embedshard::kernels {
namespace {

std::string Words(const IdCheck& check, const Fault& fault) {
  if (fault.kind == Fault::Kind::kIdOutOfRange) {
    return absl::StrFormat("ids[%d] is %d, want an id in [0, %d)", fault.position, fault.value,
                           check.id_limit);
  }
  return absl::StrFormat("ids[%d] is %d, which shard %d holds; this is shard %d of %d",
                         fault.position, fault.value, check.placement.PartitionOf(fault.value),
                         check.partition, check.placement.partitions);
}

std::string Words(const OffsetCheck& check, const Fault& fault) {
  switch (fault.kind) {
    case Fault::Kind::kFirstOffset:
      return absl::StrFormat("offsets[0] is %d, want 0", fault.value);
    case Fault::Kind::kLastOffset:
      return absl::StrFormat("offsets[%d] is %d, want the last offset to be %d (the number of ids)",
                             fault.position, fault.value, check.id_count);
    case Fault::Kind::kMeanCount:
      return absl::StrFormat("mean_counts[%d] is %d, want at least %d (the ids in the bag)",
                             fault.position - 1, fault.value, fault.bound);
    default:
      return absl::StrFormat(
          "offsets[%d] is %d, want a value from %d (the offset before it) to %d (the number of "
          "ids)",
          fault.position, fault.value, fault.bound, check.id_count);
  }
}

std::string Words(const FiniteCheck& check, const Fault& fault) {
  return absl::StrFormat("%s[%d, %d] is %f, want a finite value", std::string(check.what),
                         fault.position / check.matrix.cols, fault.position % check.matrix.cols,
                         std::bit_cast<float>(static_cast<uint32_t>(fault.value)));
}

}  // namespace

absl::Status CheckShape(const ArrayCheck& check) {
  const auto* const offsets = std::get_if<OffsetCheck>(&check);
  if (offsets == nullptr) return absl::OkStatus();
  if (offsets->offsets.empty()) {
    return absl::InvalidArgumentError("got no offsets, want one more than there are bags");
  }
  const int64_t bags = offsets->offsets.size() - 1;
  if (std::max(bags, offsets->id_count) > kMaxBatchSize) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got %d ids in %d bags, want at most %d of each", offsets->id_count, bags, kMaxBatchSize));
  }
  return absl::OkStatus();
}

absl::Status Describe(const ArrayCheck& check, const Fault& fault) {
  if (!fault.found()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      std::visit([&](const auto& typed) { return Words(typed, fault); }, check));
}

}  // namespace embedshard::kernels
