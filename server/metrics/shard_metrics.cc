#include "server/metrics/shard_metrics.h"

#include <cstdint>
#include <map>
#include <string>
#include <utility>

namespace embedshard::server {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

// Kubernetes has a use of its own for "namespace".
constexpr char kNamespaceLabel[] = "training_namespace";

// Gathers samples under their families.
class Samples {
 public:
  void Gauge(const char* name, const char* help, Labels labels, auto value) {
    Add(name, help, prometheus::MetricType::Gauge, std::move(labels)).gauge.value =
        static_cast<double>(value);
  }

  void Counter(const char* name, const char* help, Labels labels, int64_t value) {
    Seconds(name, help, std::move(labels), static_cast<double>(value));
  }

  void Seconds(const char* name, const char* help, Labels labels, double value) {
    Add(name, help, prometheus::MetricType::Counter, std::move(labels)).counter.value = value;
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> families;
    for (auto& [name, family] : families_) families.push_back(std::move(family));
    return families;
  }

 private:
  prometheus::ClientMetric& Add(const char* name, const char* help, prometheus::MetricType type,
                                Labels labels) {
    auto& family =
        families_.try_emplace(name, prometheus::MetricFamily{name, help, type}).first->second;
    family.metric.emplace_back().label = std::move(labels);
    return family.metric.back();
  }

  std::map<std::string, prometheus::MetricFamily> families_;
};

// One table's counters, summed over the partitions that the shard has.
class TableSamples {
 public:
  using Counter = std::atomic<int64_t> TablePartition::Counters::*;
  using C = TablePartition::Counters;

  TableSamples(const HeldTable& table, Samples& samples)
      : table_(table), first_(*table.first()), samples_(samples) {}

  void Collect() const {
    if (first_.keyed()) CollectKeys();
    if (first_.cached()) {
      samples_.Gauge("embedshard_table_host_memory_bytes",
                     "Pinned host memory of a table that has a GPU budget.", With({}),
                     Sum(&C::host_bytes));
      CollectLookups("embedshard_cache_lookups_total",
                     "Distinct ids of each lookup, by whether their rows were on the GPU.",
                     &C::cache_hits, &C::cache_misses);
    }
    for (const auto& [kind, bytes] : {std::pair{"weights", &C::weight_bytes},
                                      {"optimizer", &C::state_bytes},
                                      {"index", &C::index_bytes}}) {
      samples_.Gauge("embedshard_table_memory_bytes",
                     "Device memory of this shard's part of a table.", With({{"kind", kind}}),
                     Sum(bytes));
    }
    for (const auto& [method, ids] :
         {std::pair{"Lookup", &C::ids_looked_up}, {"Update", &C::ids_updated}}) {
      samples_.Counter("embedshard_ids_total", "Ids looked up or updated, repeats included.",
                       With({{"method", method}}), Sum(ids));
    }
    samples_.Counter("embedshard_rows_updated_total", "Distinct rows of each update, summed.",
                     With({}), Sum(&C::rows_updated));
    samples_.Gauge("embedshard_table_step", "Updates that a table holds. A restore sets it back.",
                   With({}), first_.counters().step.load());
    samples_.Counter("embedshard_non_finite_updates_total",
                     "Updates refused or skipped for a NaN or an infinity in a gradient.", With({}),
                     Sum(&C::non_finite_updates));
    samples_.Counter(
        "embedshard_non_finite_rows_total",
        "Rows that an update left as they were, because they would not have been finite.", With({}),
        Sum(&C::non_finite_rows));
  }

 private:
  Labels With(Labels labels) const {
    labels.insert(labels.begin(), {"table", first_.name()});
    if (!first_.space().empty()) labels.push_back({kNamespaceLabel, first_.space()});
    return labels;
  }

  int64_t Sum(Counter counter) const {
    int64_t sum = 0;
    for (const auto& partition : table_.partitions) sum += partition->counters().*counter;
    return sum;
  }

  void CollectLookups(const char* metric, const char* help, Counter hits, Counter misses) const {
    samples_.Counter(metric, help, With({{"result", "hit"}}), Sum(hits));
    samples_.Counter(metric, help, With({{"result", "miss"}}), Sum(misses));
  }

  void CollectKeys() const {
    samples_.Gauge("embedshard_table_rows", "Rows in use in a keyed table.", With({}),
                   Sum(&C::rows));
    samples_.Gauge("embedshard_table_capacity_rows",
                   "This shard's share of a keyed table's capacity.", With({}),
                   first_.local_rows() * std::ssize(table_.partitions));
    samples_.Counter("embedshard_rows_admitted_total", "Ids that have been given rows.", With({}),
                     Sum(&C::admitted));
    for (const auto& [reason, rows] :
         {std::pair{"capacity", &C::evicted}, {"expired", &C::expired}}) {
      samples_.Counter("embedshard_rows_evicted_total", "Rows that a keyed table has dropped.",
                       With({{"reason", reason}}), Sum(rows));
    }
    CollectLookups("embedshard_key_lookups_total",
                   "Distinct ids of each lookup, by whether they had rows.", &C::key_hits,
                   &C::key_misses);
  }

  const HeldTable& table_;
  TablePartition& first_;
  Samples& samples_;
};

void CollectMemory(Shard& shard, Samples& samples) {
  std::map<Namespace, int64_t> by_namespace;
  for (const auto& own : shard.Tables()) by_namespace[own->space()] += own->memory_bytes();
  for (const auto& [space, bytes] : by_namespace) {
    samples.Gauge("embedshard_namespace_memory_bytes", "Device memory of a namespace's tables.",
                  {{kNamespaceLabel, space}}, bytes);
  }
  const kernels::MemoryUsage usage = shard.usage();
  samples.Gauge("embedshard_device_memory_bytes", "All of the device's memory.", {},
                usage.total_bytes);
  samples.Gauge("embedshard_device_free_memory_bytes", "Device memory that is still free.", {},
                usage.free_bytes);
  samples.Gauge("embedshard_scratch_memory_bytes",
                "Device memory that holds batches and the kernels' scratch.", {},
                usage.scratch_bytes + shard.pools().device().held_bytes());
  samples.Gauge("embedshard_staging_memory_bytes",
                "Host memory through which payloads pass; pinned, for a GPU.", {},
                shard.pools().pinned().held_bytes());
}

void CollectLoad(const ServiceLoad& load, Samples& samples) {
  for (const auto& [kind, bytes] :
       {std::pair{"lookup", load.lookup_bytes}, {"update", load.update_bytes}}) {
    samples.Gauge("embedshard_in_flight_bytes", "Payloads that have been let in and not finished.",
                  {{"kind", kind}}, bytes);
  }
  samples.Gauge("embedshard_ticket_bytes", "What tickets hold.", {}, load.ticket_bytes);
  samples.Gauge("embedshard_shared_memory_bytes", "Buffers shared with clients on this host.", {},
                load.shared_bytes);
  samples.Gauge("embedshard_waiting_parts",
                "Parts of updates that have been taken in and not yet answered.", {},
                load.waiting_parts);
  samples.Seconds("embedshard_paused_seconds_total",
                  "Time for which saves and restores have held updates up.", {},
                  load.paused_seconds);
  for (const auto& [trainer, pace] : load.paces) {
    const Labels labels = {{"training_job", trainer.first},
                           {"rank", std::to_string(trainer.second)}};
    samples.Counter("embedshard_rank_parts_total", "Parts that a trainer has sent.", labels,
                    pace.parts);
    samples.Seconds("embedshard_rank_late_seconds_total",
                    "How long after the first part of each update a trainer's came.", labels,
                    pace.late_seconds);
    samples.Gauge("embedshard_rank_awaited_seconds",
                  "For how long other ranks have now been waiting for a trainer.", labels,
                  pace.awaited_seconds);
    samples.Counter("embedshard_rank_timeouts_total",
                    "Writers that have ended because a trainer did not come in time.", labels,
                    pace.timeouts);
  }
}

void CollectReplica(const ReplicaLoad& load, Samples& samples) {
  for (const char* role : {"primary", "backup", "filling", "waiting"}) {
    samples.Gauge("embedshard_replica_role", "1 for the role that this copy has.", {{"role", role}},
                  load.role == role ? 1 : 0);
  }
  samples.Gauge("embedshard_replica_term", "How many primaries the shard has had.", {}, load.term);
  samples.Gauge("embedshard_replica_copies", "How many copies the shard is meant to have.", {},
                load.copies);
  samples.Gauge("embedshard_replica_backups", "On a primary, the backups that are in step.", {},
                load.backups);
  samples.Gauge("embedshard_replica_lag_entries",
                "Entries that some backup lacks, or that this backup has yet to apply.", {},
                load.lag_entries);
  samples.Counter("embedshard_replica_takeovers_total",
                  "Times that it has gone from backup to primary.", {}, load.takeovers);
  samples.Counter("embedshard_replica_divergences_total",
                  "Times that it has differed from its primary.", {}, load.divergences);
  samples.Counter("embedshard_replica_arbiter_errors_total",
                  "Calls to the arbiter that have failed.", {}, load.arbiter_errors);
  samples.Counter("embedshard_replica_fill_bytes_total", "Of rows that it has sent to new copies.",
                  {}, load.fill_bytes);
}

}  // namespace

std::vector<prometheus::MetricFamily> ShardMetrics::Collect() const {
  shard_.CollectCounts();
  Samples samples;
  if (shard_.id().is_member()) {
    samples.Gauge("embedshard_shard_info", "Which shard this is. Always 1.",
                  {{"shard_index", std::to_string(shard_.id().index)},
                   {"shard_count", std::to_string(shard_.id().count)},
                   {"device", shard_.backend().device()},
                   {"version", EMBEDSHARD_VERSION}},
                  1);
  }
  const ServiceLoad load = load_();
  samples.Gauge("embedshard_needs_restore", "1 if the shard has lost updates.", {},
                shard_.standing(kEveryNamespace).needs_restore.empty() ? 0 : 1);
  samples.Gauge("embedshard_checkpoint_last_success_timestamp_seconds",
                "When the latest checkpoint was made, or 0 if there is none.", {},
                load.last_checkpoint_time);
  samples.Gauge("embedshard_checkpoint_failing", "1 if the latest save has failed on this shard.",
                {}, load.saves_fail ? 1 : 0);
  samples.Gauge("embedshard_damaged_checkpoints",
                "Checkpoints that are known to be damaged. Shard 0 counts for the fleet.", {},
                load.damaged_checkpoints);
  for (const auto& [when, updates] :
       {std::pair{"early", shard_.sorted_early()}, {"late", shard_.sorted_late()}}) {
    samples.Counter("embedshard_sorts_total",
                    "Updates, by whether their ids were sorted before their gradients came.",
                    {{"when", when}}, updates);
  }
  samples.Gauge("embedshard_fleet_shards", "How many shards the fleet should have.", {},
                shard_.id().count);
  samples.Gauge("embedshard_layout_version", "1, and one more for each resize or alter.", {},
                shard_.layout_version());
  samples.Gauge("embedshard_resizing", "1 while the shard has a part in a resize.", {},
                load.resizing ? 1 : 0);
  samples.Counter("embedshard_resize_sent_bytes_total", "Of rows that it has sent in resizes.", {},
                  load.resize_sent_bytes);
  CollectMemory(shard_, samples);
  CollectLoad(load, samples);
  if (load.replica) CollectReplica(*load.replica, samples);
  for (const SharedTable& table : shard_.HeldTables()) TableSamples(*table, samples).Collect();
  return samples.Take();
}

}  // namespace embedshard::server
