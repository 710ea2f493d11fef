#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "client/python/gil.h"
#include "embedshard/client/fleet.h"

namespace embedshard::python {

// Python's Prefetched: a lookup that is under way, and what its second half needs.
struct Prefetch {
  Prefetch(Prefetched begun, std::vector<Table> its_tables, int its_gpu)
      : lookup(std::make_shared<Prefetched>(std::move(begun))),
        tables(std::move(its_tables)),
        gpu(its_gpu) {}
  Prefetch(Prefetch&&) = default;
  ~Prefetch() { DropWithoutGil(std::move(lookup)); }

  std::shared_ptr<Prefetched> lookup;
  std::vector<Table> tables;  // For each output, the one that an error names.
  int gpu;
  bool packed = false;
};

}  // namespace embedshard::python
