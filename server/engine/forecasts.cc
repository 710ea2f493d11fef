#include "server/engine/forecasts.h"

#include <algorithm>
#include <chrono>
#include <optional>

#include "absl/container/flat_hash_map.h"

namespace embedshard::server {
namespace {

constexpr size_t kMostForecasts = 1024;
constexpr std::chrono::minutes kLife(2);  // As a ticket's.
// Clients choose the numbers. Sums of ones below this cannot overflow.
constexpr int64_t kLargestSequence = int64_t{1} << 60;

bool IsNamed(const LookupName& name) {
  return name.source != 0 && name.sequence >= 0 && name.sequence < kLargestSequence;
}

// Nothing unless all of the update's features come from lookups that have names.
std::optional<std::pair<uint64_t, uint64_t>> SeriesOf(const UpdateOp& update) {
  size_t features = 0;
  for (const FeatureRun& run : update.runs) {
    if (!IsNamed(run.name)) return std::nullopt;
    features += run.count;
  }
  if (features == 0 || features != update.features.size()) return std::nullopt;
  return std::pair(update.runs[0].name.source, update.tables[0]->instance());
}

}  // namespace

std::shared_ptr<Batch> Forecasts::NoteLookup(const Op& lookup) {
  if (!IsNamed(lookup.name)) return lookup.batch;
  const MutexLock lock(mutex_);
  lookups_[lookup.name] = lookup.batch;
  const auto awaited = awaited_.find(lookup.name);
  if (awaited == awaited_.end()) return lookup.batch;
  Forecast& forecast = forecasts_.at(awaited->second);
  forecast.missing.erase(lookup.name);
  return Assemble(forecast);
}

std::shared_ptr<Batch> Forecasts::Assemble(Forecast& forecast) {
  if (!forecast.missing.empty()) return nullptr;
  forecast.batch = nullptr;
  Op whole;
  absl::flat_hash_map<const TablePartition*, int32_t> places;
  std::set<const Batch*> kept;
  for (Run& run : forecast.runs) {
    const std::shared_ptr<Batch> lookup = lookups_[run.name].lock();
    if (lookup == nullptr) return nullptr;
    run.lookup = lookup;
    if (kept.insert(lookup.get()).second) {
      whole.memory.insert(whole.memory.end(), lookup->memory().begin(), lookup->memory().end());
    }
    // A batch leaves out the features that have no outputs. Empty ones stand in for those.
    const size_t start = whole.features.size();
    whole.features.resize(start + run.count);
    const std::span<const int32_t> origins = lookup->origins();
    for (auto origin = std::ranges::lower_bound(origins, run.first);
         origin != origins.end() && *origin < run.first + run.count; ++origin) {
      kernels::Feature feature = lookup->features()[origin - origins.begin()];
      const std::shared_ptr<TablePartition>& table = lookup->members()[feature.table].table;
      const auto [place, fresh] = places.try_emplace(table.get(), whole.tables.size());
      if (fresh) whole.tables.push_back(table);
      feature.table = place->second;
      whole.features[start + *origin - run.first] = feature;
    }
  }
  return forecast.batch = std::make_shared<Batch>(whole);
}

void Forecasts::Match(UpdateOp& update) {
  const std::optional<Series> series = update.batch ? std::nullopt : SeriesOf(update);
  if (!series) return;
  const MutexLock lock(mutex_);
  const auto found = forecasts_.find(*series);
  const auto same = [](const Run& foreseen, const FeatureRun& run) {
    return foreseen.lookup.lock() == run.lookup && foreseen.first == run.first &&
           foreseen.count == run.count;
  };
  if (found != forecasts_.end() && std::ranges::equal(found->second.runs, update.runs, same)) {
    update.batch = std::move(found->second.batch);
  }
}

std::shared_ptr<Batch> Forecasts::NoteUpdate(const UpdateOp& update) {
  const std::optional<Series> series = SeriesOf(update);
  if (!series) return nullptr;
  const MutexLock lock(mutex_);
  for (const FeatureRun& run : update.runs) lookups_.erase(run.name);
  std::map<uint64_t, int64_t> earlier_starts;
  if (const auto earlier = forecasts_.find(*series); earlier != forecasts_.end()) {
    earlier_starts = std::move(earlier->second.last_starts);
    Remove(*series);
  }
  // A lookup that nothing awaits is sorted by itself.
  if (update.batch == update.runs[0].lookup || forecasts_.size() >= kMostForecasts) return nullptr;

  Forecast& next = forecasts_[*series] = {.made = Clock::now()};
  std::map<uint64_t, int64_t> ends;
  for (const FeatureRun& run : update.runs) {
    const auto [source, sequence] = run.name;
    int64_t& start = next.last_starts.try_emplace(source, sequence).first->second;
    start = std::min(start, sequence);
    ends[source] = std::max(ends[source], sequence + 1);
  }
  for (const FeatureRun& run : update.runs) {
    const uint64_t source = run.name.source;
    const int64_t start = next.last_starts[source];
    // A client may make other lookups between two updates.
    const auto earlier = earlier_starts.find(source);
    const bool has_period = earlier != earlier_starts.end() && earlier->second < start;
    const int64_t period = has_period ? start - earlier->second : ends[source] - start;
    const LookupName name{source, run.name.sequence + period};
    next.runs.push_back({name, run.first, run.count});
    awaited_[name] = *series;
    if (!lookups_.contains(name)) next.missing.insert(name);
  }
  return Assemble(next);
}

void Forecasts::Remove(Series series) {
  for (const Run& run : forecasts_.at(series).runs) {
    const auto awaited = awaited_.find(run.name);
    if (awaited != awaited_.end() && awaited->second == series) awaited_.erase(awaited);
  }
  forecasts_.erase(series);
}

void Forecasts::Sweep(Clock::time_point now) {
  const MutexLock lock(mutex_);
  std::erase_if(lookups_, [](const auto& entry) { return entry.second.expired(); });
  std::vector<Series> old;
  for (auto& [series, forecast] : forecasts_) {
    if (std::ranges::any_of(forecast.runs, [](const Run& run) { return run.lookup.expired(); })) {
      forecast.batch = nullptr;
    }
    if (now - forecast.made >= kLife) old.push_back(series);
  }
  for (const Series& series : old) Remove(series);
}

}  // namespace embedshard::server
