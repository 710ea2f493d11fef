// One optimizer step on one row, written once for both devices.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/host_device.h"
#include "kernels/optimizer.h"
#include "kernels/rules/random.h"

namespace embedshard::kernels {

constexpr float LargestValue(DType dtype) {
  if (dtype == DType::kFloat32) return FLT_MAX;
  return dtype == DType::kFloat16 ? 65504.0F : 0x1.FEp127F;
}

// False of a NaN.
EMBEDSHARD_HOST_DEVICE bool Within(float value, float limit = FLT_MAX) {
  return fabsf(value) <= limit;
}

// The constants of one update of one table, worked out once on the host.
struct UpdateRule {
  UpdateRule() = default;
  UpdateRule(const TableView& table, const TableStep& step)
      : kind(table.optimizer.kind),
        lr(step.lr),
        eps(table.optimizer.eps),
        max_norm(table.optimizer.max_norm),
        beta1(table.optimizer.beta1),
        beta2(table.optimizer.beta2),
        inverse_dim(1.0F / static_cast<float>(table.weights.cols)),
        gradient_scale(step.gradient_scale),
        largest_weight(LargestValue(table.weights.dtype)),
        rounding_key(Derive(~table.key, static_cast<uint64_t>(step.number))) {
    const Optimizer& optimizer = table.optimizer;
    if (optimizer.weight_decay_mode == Optimizer::Decay::kL2) l2 = optimizer.weight_decay;
    if (optimizer.weight_decay_mode == Optimizer::Decay::kDecoupled) {
      kept = 1 - lr * optimizer.weight_decay;
    }
    if (kind == Optimizer::Kind::kFtrl) {
      eps = optimizer.beta;
      l1 = optimizer.l1;
      l2 = optimizer.l2;
    }
    if (kind == Optimizer::Kind::kAdam) {
      const auto t = static_cast<double>(step.number);
      lr = static_cast<float>(lr * std::sqrt(1 - std::pow(beta2, t)) / (1 - std::pow(beta1, t)));
    }
  }

  // A 16-bit table rounds column c of this id with RoundingBits(RoundingKey(id), c).
  EMBEDSHARD_HOST_DEVICE uint64_t RoundingKey(int64_t id) const {
    return Mix(rounding_key + static_cast<uint64_t>(id));
  }

  Optimizer::Kind kind = Optimizer::Kind::kSgd;
  float lr = 0;   // For Adam, with the bias correction.
  float eps = 0;  // For FTRL, its beta.
  float l1 = 0;
  float l2 = 0;
  float kept = 1;  // The share of a weight that decoupled decay leaves.
  float max_norm = 0;
  float beta1 = 0;
  float beta2 = 0;
  float inverse_dim = 0;
  float gradient_scale = 1;
  float largest_weight = 0;  // Anything larger could round to an infinity.
  uint64_t rounding_key = 0;
};

// Random bits for Stochastic, which reads only the upper 16. So two columns share one hash.
EMBEDSHARD_HOST_DEVICE uint32_t RoundingBits(uint64_t rounding_key, uint32_t column) {
  return RandomBits(rounding_key, column / 2) << (column % 2 * 16);
}

// The GPU's compiler is told to fuse nothing by itself, so that all its paths round alike.
EMBEDSHARD_HOST_DEVICE float MultiplyAdd(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// A `Row` holds a copy of one row's weights w and state, and its summed gradient g, as floats,
// however its device spreads them over lanes. It offers:
//
//   float Sum(f)             the sum of f(w, g) over the row's columns
//   void Map(f)              w = f(w, g) in each column
//   void MapWithState(f)     w = f(w, g, s), where f changes the column's state s
//   void MapWithMoments(f)   w = f(w, g, a, v), likewise
//   float accumulator(), void set_accumulator(float)   the state of row-wise Adagrad
//
// The caller stores the copy only if every weight is Within the rule's largest_weight and all the
// state is finite. So whatever overflows on the way must show in one of them.
template <typename Row>
EMBEDSHARD_HOST_DEVICE void StepRowwiseAdagrad(const UpdateRule& rule, Row& row) {
  const float scale = rule.gradient_scale;
  const float l2 = rule.l2;
  const float before = row.accumulator();
  const float squares = row.Sum([=](float w, float g) {
    const float decayed = MultiplyAdd(l2, w, scale * g);
    return decayed * decayed;
  });
  const float accumulator = before + squares * rule.inverse_dim;
  row.set_accumulator(accumulator);

  const float rate = rule.lr / (sqrtf(accumulator) + rule.eps);
  const float kept = rule.kept - rate * l2;
  const float step = rate * scale;
  row.Map([=](float w, float g) { return MultiplyAdd(-step, g, kept * w); });

  if (rule.max_norm > 0) {
    const float norm = sqrtf(row.Sum([](float w, float /*g*/) { return w * w; }));
    float clip = norm > rule.max_norm ? rule.max_norm / norm : 1.0F;
    if (!Within(norm)) clip = norm;  // A clip of 0 would hide the overflow, and erase the row.
    row.Map([=](float w, float /*g*/) { return w * clip; });
  }
}

template <typename Row>
EMBEDSHARD_HOST_DEVICE void StepSgd(const UpdateRule& rule, Row& row) {
  const float step = rule.lr * rule.gradient_scale;
  const float kept = rule.kept - rule.lr * rule.l2;
  row.Map([=](float w, float g) { return MultiplyAdd(-step, g, kept * w); });
}

// Algorithm 1 of McMahan et al., "Ad Click Prediction: a View from the Trenches" (2013), for one
// column. `n` is the sum of its squared gradients.
struct FtrlStep {
  EMBEDSHARD_HOST_DEVICE float operator()(float w, float g, float& n, float& z) const {
    if (lr == 0) return w;
    g *= scale;
    const float before = sqrtf(n);
    n += g * g;
    const float root = sqrtf(n);
    // The difference of the two roots, which would cancel if it were taken as one.
    const float rise = root > 0 ? g * g / (root + before) : 0.0F;
    z += g - rise / lr * w;
    return fabsf(z) <= l1 ? 0.0F : (copysignf(l1, z) - z) / ((beta + root) / lr + l2);
  }

  float scale;
  float lr;
  float beta;
  float l1;
  float l2;
};

template <typename Row>
EMBEDSHARD_HOST_DEVICE void StepRow(const UpdateRule& rule, Row& row) {
  if (rule.kind == Optimizer::Kind::kRowwiseAdagrad) {
    StepRowwiseAdagrad(rule, row);
    return;
  }
  const float scale = rule.gradient_scale;
  const float lr = rule.lr;
  const float eps = rule.eps;
  const float l2 = rule.l2;
  const float kept = rule.kept;
  if (rule.kind == Optimizer::Kind::kSgd) {
    StepSgd(rule, row);
  } else if (rule.kind == Optimizer::Kind::kAdagrad) {
    row.MapWithState([=](float w, float g, float& s) {
      g = MultiplyAdd(l2, w, scale * g);
      s += g * g;
      return kept * w - lr * g / (sqrtf(s) + eps);
    });
  } else if (rule.kind == Optimizer::Kind::kFtrl) {
    row.MapWithMoments(FtrlStep{scale, lr, eps, rule.l1, l2});
  } else {
    const float beta1 = rule.beta1;
    const float beta2 = rule.beta2;
    row.MapWithMoments([=](float w, float g, float& a, float& v) {
      g = MultiplyAdd(l2, w, scale * g);
      a = beta1 * a + (1 - beta1) * g;
      v = beta2 * v + (1 - beta2) * g * g;
      return kept * w - lr * a / (sqrtf(v) + eps);
    });
  }
}

}  // namespace embedshard::kernels
