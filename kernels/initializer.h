// What a table's initial values are drawn from.
#pragma once

#include <cstdint>

namespace embedshard {

struct Initializer {
  enum class Kind : uint8_t { kConstant, kUniform, kNormal };

  static Initializer Constant(float value) { return {Kind::kConstant, value, 0}; }
  static Initializer Uniform(float low, float high) { return {Kind::kUniform, low, high}; }
  static Initializer Normal(float mean, float stddev) { return {Kind::kNormal, mean, stddev}; }

  bool operator==(const Initializer&) const = default;

  Kind kind = Kind::kNormal;
  float first = 0;       // The value, the lower bound or the mean.
  float second = 0.01F;  // The upper bound or the standard deviation.
};

}  // namespace embedshard
