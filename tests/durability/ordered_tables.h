// Tables whose bits depend on the order of their updates, and of the ranks within each: one under
// row-wise Adagrad, and two that evict. They belong to the trainers from `owner` on.
#pragma once

#include <list>
#include <map>
#include <span>
#include <vector>

#include "tests/durability/job.h"

namespace embedshard {

// Creates them, or opens them.
std::vector<Table> OrderedTables(const Fleet& fleet, int owner);

// Keeps the gradients of an update.
class OrderedPart {
 public:
  // Looks up a trainer's ids for a step, and appends the features and gradients of its update.
  absl::Status Add(const Fleet& fleet, std::span<const Table> tables, int trainer, int step,
                   std::vector<SavedFeature>& saved, std::vector<ConstMatrixView>& gradients);

 private:
  std::list<Floats> values_;
};

// Trains the tables afresh with one plain update a step, which has the ranks' features in order,
// and compares them with what was `seen` after so many steps.
void ExpectAsUndisturbed(const Fleet& fleet, int owner, int ranks,
                         const std::multimap<int, Snapshot>& seen);

}  // namespace embedshard
