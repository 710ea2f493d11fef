#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/plan_pool.h"
#include "server/engine/op.h"
#include "wire/work.h"

namespace embedshard::server {

// What can be worked out from an op's ids: which are distinct, and their sorted order. That stays
// true whatever happens to the tables, so a ticket can keep it. Only the holder of the device may
// call it.
class Batch {
 public:
  // The slots that the last search of a keyed table found, which spare the next one its work.
  struct Found {
    int32_t* slots = nullptr;  // Of each distinct id.
    int64_t released = -1;     // The directory's count then. With any other, the slots are stale.
    bool all = false;          // No id was missing.
  };

  // A table that has work to do.
  struct Member {
    std::shared_ptr<TablePartition> table;
    absl::InlinedVector<int32_t, 4> features;  // Indices into features().
    int64_t id_count = 0;
    int64_t outputs = 0;

    // These are set by Number.
    bool numbered = false;
    IndexView distinct;
    int32_t* inverse = nullptr;  // For all of its features' ids, one feature after another.
    MaybeId padding_place;       // In `distinct`.
    mutable Found found;
    // Only in Number's `meanwhile`, when `distinct` is as long as it could be: its real length, in
    // device memory.
    const int32_t* distinct_count = nullptr;

    bool mapped() const { return table->mapped(); }
  };

  explicit Batch(const Op& op);

  std::span<const Member> members() const { return members_; }
  // Those of the op that have outputs. Their `table` is an index into members().
  std::span<const kernels::Feature> features() const { return features_; }

  std::span<const int32_t> origins() const { return origins_; }
  std::span<const kernels::Loan> memory() const { return memory_; }
  bool sorted() const { return plan_ != nullptr; }
  bool any_mapped() const { return any_mapped_; }

  // Picks the matrices of features() from those of the op's features. It may put them in `room`.
  template <typename View>
  std::span<const View> Pick(const std::vector<View>& matrices,
                             std::vector<View>&& room = {}) const {
    if (origins_.size() == matrices.size()) return matrices;
    for (const int32_t origin : origins_) room.push_back(matrices[origin]);
    return room;
  }

  // Removes the repeats from the ids of the mapped members, or of all. If there are any such, it
  // calls `meanwhile`, whose work then shares the wait, and waits for the device.
  absl::Status Number(
      bool all, wire::Work& work,
      absl::FunctionRef<absl::Status()> meanwhile = [] { return absl::OkStatus(); });
  // Makes a member's features name other ids, which lie as its `inverse` does.
  void Rename(const Member& member, const int32_t* ids, std::span<kernels::Feature> features) const;

  // What kernels take. It refers to the batch, or to copies of its own that may be changed.
  class Views {
   public:
    explicit Views(const Batch& batch);

    kernels::Batch get() const;
    // These need a batch with a mapped member.
    std::span<kernels::TableView> tables() { return tables_; }
    std::span<kernels::Feature> features() { return features_; }

   private:
    const Batch* batch_;
    std::vector<kernels::TableView> tables_;
    std::vector<kernels::Feature> features_;
  };
  // For Apply. A keyed table's rows are sorted as they are numbered, and any other's by row.
  Views ForApply() const;
  // Sorts that, unless it has been. Number must have been called.
  absl::StatusOr<const kernels::Plan*> Sort(kernels::PlanPool& plans, kernels::Backend& backend);

 private:
  std::vector<Member> members_;
  bool any_mapped_ = false;
  std::vector<kernels::TableView> fixed_views_;  // Of each member, if none is mapped.
  int64_t moves_ = TablePartition::moves();      // As of those.
  std::vector<kernels::Feature> features_;
  std::vector<int32_t> origins_;  // Each feature's place in the op.
  std::vector<kernels::Loan> memory_;
  std::shared_ptr<kernels::Plan> plan_;
};

}  // namespace embedshard::server
