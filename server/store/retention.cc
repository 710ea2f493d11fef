#include "server/store/retention.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "wire/stored/manifest.h"

namespace embedshard::server {
namespace {

using Entry = Store::Entry;

constexpr char kDigits[] = "0123456789";

// Of a long line of later checkpoints, only the latest and the earliest are tried: the first may
// just have been written, and the others share the most with what is to go.
constexpr size_t kHeirsAtEachEnd = 2;

// Where the number starts that ends before `end`.
size_t StartOfNumber(const std::string& name, size_t end) {
  return name.find_last_not_of(kDigits, end - 1) + 1;
}

// `heirs` are the checkpoints that count against `old`.
void PlanRemoval(const Entry& old, std::vector<const Entry*> heirs,
                 const std::set<std::string>& trusted, const Store& store, RetentionPlan& plan) {
  const absl::StatusOr<v1::Manifest> own = store.Read(old);
  if (!own.ok()) return;
  const Files shared = FilesOf(*own);
  if (heirs.size() > 2 * kHeirsAtEachEnd) {
    heirs.erase(heirs.begin() + kHeirsAtEachEnd, heirs.end() - kHeirsAtEachEnd);
  }
  std::optional<std::pair<int64_t, std::vector<v1::SavedFile>>> cheapest;
  for (const Entry* heir : heirs) {
    const absl::StatusOr<v1::Manifest> manifest = store.Read(*heir);
    if (!manifest.ok()) continue;
    int64_t bytes = 0;
    std::vector<v1::SavedFile> unread;
    for (const auto& [path, file] : FilesOf(*manifest)) {
      if (shared.contains(path) || trusted.contains(path)) continue;
      bytes += file->bytes();
      unread.push_back(*file);
    }
    if (unread.empty()) return plan.remove.push_back(old.name);
    if (!cheapest || bytes < cheapest->first) cheapest = {bytes, std::move(unread)};
  }
  if (cheapest && plan.read.empty()) plan.read = std::move(cheapest->second);
}

}  // namespace

std::string SeriesOf(const std::string& name) {
  const size_t end = name.find_last_of(kDigits) + 1;
  if (end == 0) return name;
  size_t start = StartOfNumber(name, end);
  if (end - start == 6 && start >= 9 && start - 1 - StartOfNumber(name, start - 1) == 8) start -= 9;
  return name.substr(0, start) + "#" + name.substr(end);
}

RetentionPlan PlanRetention(const Retention& retention, std::span<const Entry> entries,
                            const std::set<std::string>& trusted, const Store& store) {
  RetentionPlan plan;
  if (retention.keep == 0 && retention.set_aside.empty()) return plan;
  const std::string series = SeriesOf(retention.name);
  std::vector<const Entry*> kept;  // Those of the series that are not known to be damaged.
  for (const Entry& entry : std::views::reverse(entries)) {
    const bool set_aside = entry.name == retention.set_aside;
    if (!entry.summary.ok() || (!set_aside && SeriesOf(entry.name) != series)) continue;
    std::vector<const Entry*> heirs;
    if (set_aside || std::ssize(kept) >= retention.keep) {
      // A checkpoint may not push out one that has more in it.
      std::ranges::copy_if(kept, std::back_inserter(heirs), [&](const Entry* later) {
        return set_aside ? later->name == retention.name
                         : (*later->summary)->substance >= (*entry.summary)->substance;
      });
    }
    if (set_aside || (retention.keep > 0 && std::ssize(heirs) >= retention.keep)) {
      PlanRemoval(entry, std::move(heirs), trusted, store, plan);
    } else if (entry.damage.empty() && (retention.keep > 0 || entry.name == retention.name)) {
      kept.push_back(&entry);
    }
  }
  return plan;
}

}  // namespace embedshard::server
