// The benchmark's workloads. The first nine are those of workloads.py, id for id.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/batch.h"

namespace embedshard::benchmarks {

struct TableShape {
  int64_t rows = 0;
  int64_t dim = 0;
  int64_t bag = 1;       // Ids for each example.
  double skew = 0;       // Power-law exponent; 0 is uniform.
  int64_t distinct = 0;  // Draw from this many ids only; 0 means all rows.
};

// What other libraries took on an H100 80GB HBM3. docs/performance.md has their versions.
struct PeerFigures {
  double best_lookup_us = 0;
  double fbgemm_update_us = 0;
  double fbgemm_scratch_mb = 0;
};

struct Workload {
  std::string name;
  std::vector<TableShape> tables;
  int64_t batch = 0;
  Pooling pooling = Pooling::kSum;
  DType dtype = DType::kFloat32;  // Of weights, outputs and gradients.
  std::optional<PeerFigures> peers;
  bool uneven = false;  // The same ids, in bags whose lengths follow a power law.
  Optimizer optimizer;
  uint64_t seed = 0;  // Of the ids. workloads.py draws those of 0.
};

std::vector<Workload> AllWorkloads();

std::vector<int64_t> DrawIds(const Workload& workload, int table, int step);
std::vector<int64_t> BagOffsets(const Workload& workload, int table);

}  // namespace embedshard::benchmarks
