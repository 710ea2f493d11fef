// The parsers that the project wrote, as functions of arbitrary bytes.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace embedshard::fuzz {

struct Target {
  // Returns whether the input was accepted. Ends the process if a promise is broken.
  bool (*run)(std::string_view input);
  // Inputs that it accepts.
  std::vector<std::string> (*seeds)();
  // Optional: a change that knows the input's structure.
  void (*mutate)(std::string& input, uint32_t seed) = nullptr;
};

Target WireTarget();
Target LaneTarget();
Target RequestTarget();
Target CheckpointTarget();
Target WeightsTarget();

inline std::map<std::string, Target> Targets() {
  return {{"wire", WireTarget()},
          {"lane", LaneTarget()},
          {"request", RequestTarget()},
          {"checkpoint", CheckpointTarget()},
          {"weights", WeightsTarget()}};
}

inline void Require(bool holds, std::string_view promise) {
  if (holds) return;
  std::fprintf(stderr, "broken: %.*s\n", static_cast<int>(promise.size()), promise.data());
  std::abort();
}

}  // namespace embedshard::fuzz
