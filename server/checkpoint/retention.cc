#include "server/checkpoint/retention.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "server/checkpoint/manifest.h"

namespace embedshard::server {
namespace {

using Entry = Store::Entry;

constexpr char kDigits[] = "0123456789";

// A fleet that has been reset saves no tables, and then untrained ones. Neither may push out more.
enum class Substance : uint8_t { kEmpty, kUntrained, kTrained };

Substance SubstanceOf(const v1::Manifest& manifest) {
  if (manifest.tables().empty()) return Substance::kEmpty;
  return std::ranges::any_of(manifest.tables(), &v1::SavedTable::changed) ? Substance::kTrained
                                                                          : Substance::kUntrained;
}

// Where the number starts that ends before `end`.
size_t StartOfNumber(const std::string& name, size_t end) {
  return name.find_last_not_of(kDigits, end - 1) + 1;
}

// `heirs` are the checkpoints that count against `old`.
void PlanRemoval(const Entry& old, std::span<const Entry* const> heirs,
                 const std::set<std::string>& trusted, RetentionPlan& plan) {
  const Files shared = FilesOf(*old.manifest);
  std::optional<std::pair<int64_t, std::vector<const v1::SavedFile*>>> cheapest;
  for (const Entry* heir : heirs) {
    int64_t bytes = 0;
    std::vector<const v1::SavedFile*> unread;
    for (const auto& [path, file] : FilesOf(*heir->manifest)) {
      if (shared.contains(path) || trusted.contains(path)) continue;
      bytes += file->bytes();
      unread.push_back(file);
    }
    if (unread.empty()) return plan.remove.push_back(old.name);
    if (!cheapest || bytes < cheapest->first) cheapest = {bytes, std::move(unread)};
  }
  if (!cheapest || !plan.read.empty()) return;
  for (const v1::SavedFile* file : cheapest->second) plan.read.push_back(*file);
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
                            const std::set<std::string>& trusted) {
  RetentionPlan plan;
  const std::string series = SeriesOf(retention.name);
  std::vector<const Entry*> kept;  // Those of the series that are not known to be damaged.
  for (const Entry& entry : std::views::reverse(entries)) {
    const bool set_aside = entry.name == retention.set_aside;
    if (!entry.manifest.ok() || (!set_aside && SeriesOf(entry.name) != series)) continue;
    std::vector<const Entry*> heirs;
    std::ranges::copy_if(kept, std::back_inserter(heirs), [&](const Entry* later) {
      return set_aside ? later->name == retention.name
                       : SubstanceOf(*later->manifest) >= SubstanceOf(*entry.manifest);
    });
    if (set_aside || (retention.keep > 0 && std::ssize(heirs) >= retention.keep)) {
      PlanRemoval(entry, heirs, trusted, plan);
    } else if (entry.damage.empty() && (retention.keep > 0 || entry.name == retention.name)) {
      kept.push_back(&entry);
    }
  }
  return plan;
}

}  // namespace embedshard::server
