// Decides which checkpoints a save's `keep` deletes.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "embedshard/v1/manifest.pb.h"
#include "server/store/store.h"

namespace embedshard::server {

// The same for names that differ only in their last number. A date and a time, as in
// 20260101-120000, count as one number.
std::string SeriesOf(const std::string& name);

// What follows from one save.
struct Retention {
  std::string name;
  int keep = 0;           // 0 keeps all.
  std::string set_aside;  // As in Store::Committed.
};

// A checkpoint goes only when one that stays is whole wherever it is. An increment shares files
// that nobody has read since they were written, so showing that may take reading some.
struct RetentionPlan {
  std::vector<std::string> remove;
  std::vector<v1::SavedFile> read;  // Then plan again.
};

// `entries` are as Store::List gives them. `trusted` has the paths of the files that have just been
// written, or read and found whole.
RetentionPlan PlanRetention(const Retention& retention, std::span<const Store::Entry> entries,
                            const std::set<std::string>& trusted, const Store& store);

}  // namespace embedshard::server
