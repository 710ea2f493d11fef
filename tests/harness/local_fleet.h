#pragma once

#include <memory>
#include <string>
#include <vector>

#include "embedshard/client/fleet.h"
#include "tests/harness/process.h"

namespace embedshard::harness {

// Real embedshard-server processes on free loopback ports. Failures throw, ending the test.
class LocalFleet {
 public:
  // Returns once all are ready.
  explicit LocalFleet(int shards, std::string device = "cpu", std::vector<std::string> flags = {});

  // A fleet with no tables that lasts as long as the process, because a GPU's servers start slowly.
  static LocalFleet& Shared(int shards, const std::string& device = "cpu");

  std::string addresses() const;
  const std::string& address(int shard) const { return shards_[shard].address; }
  const std::string& metrics_address(int shard) const { return shards_[shard].metrics_address; }
  Process& process(int shard) { return *shards_[shard].process; }

  // Retries only if `options` has a retry_timeout other than the default.
  Fleet Connect(FleetOptions options = {}) const;

  // Kills a shard, and starts an empty one at its address. `flags` override the others.
  void Restart(int shard, const std::vector<std::string>& flags = {});

  // The text at /metrics.
  std::string Scrape(int shard) const;
  // The value of a series such as `name{label="value"}`, summed over the shards that have it.
  double Metric(const std::string& series) const;

 private:
  struct Shard {
    std::unique_ptr<Process> process;
    std::string address = "127.0.0.1:0";
    std::string metrics_address;
  };

  void Start(int shard, const std::vector<std::string>& more_flags);
  void AwaitReady(int shard);

  std::string device_;
  std::vector<std::string> flags_;
  std::vector<Shard> shards_;
};

}  // namespace embedshard::harness
