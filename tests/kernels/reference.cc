#include "tests/kernels/reference.h"

#include <algorithm>
#include <cmath>

namespace embedshard::kernels::reference {
namespace {

// The positions of the ids that make one output, without padding.
std::vector<int64_t> Members(const HostTable& table, const HostFeature& feature, int64_t output) {
  const bool pooled = feature.pooling != Pooling::kNone;
  std::vector<int64_t> members;
  const int64_t end = pooled ? feature.offsets[output + 1] : output + 1;
  for (int64_t i = pooled ? feature.offsets[output] : output; i < end; ++i) {
    if (feature.ids[i] != table.padding_row) members.push_back(i);
  }
  return members;
}

double Divisor(const HostFeature& feature, int64_t bag, size_t members) {
  if (feature.pooling != Pooling::kMean) return 1;
  return feature.mean_counts.empty() ? static_cast<double>(members) : feature.mean_counts[bag];
}

double IdWeight(const HostFeature& feature, int64_t i) {
  return feature.id_weights.empty() ? 1 : feature.id_weights[i];
}

std::vector<double> RowOf(const std::vector<float>& values, int64_t rows, int64_t row) {
  const int64_t width = std::ssize(values) / rows;
  return {values.begin() + row * width, values.begin() + (row + 1) * width};
}

void StepRowwiseAdagrad(const Optimizer& optimizer, double lr, const std::vector<double>& g,
                        std::vector<double>& w, double& s) {
  const double wd = optimizer.weight_decay;
  const bool l2 = optimizer.weight_decay_mode == Optimizer::Decay::kL2;
  for (size_t c = 0; c < w.size(); ++c) {
    s += std::pow(l2 ? g[c] + wd * w[c] : g[c], 2) / static_cast<double>(w.size());
  }
  const double m = lr / (std::sqrt(s) + optimizer.eps);
  double kept = l2 ? 1 - m * wd : 1;
  if (optimizer.weight_decay_mode == Optimizer::Decay::kDecoupled) kept = 1 - lr * wd;
  double squares = 0;
  for (size_t c = 0; c < w.size(); ++c) {
    w[c] = kept * w[c] - m * g[c];
    squares += w[c] * w[c];
  }
  if (optimizer.max_norm > 0 && std::sqrt(squares) > optimizer.max_norm) {
    for (double& weight : w) weight *= optimizer.max_norm / std::sqrt(squares);
  }
}

}  // namespace

void Sum::Add(double term, double divisor) {
  value_ += term / divisor;
  magnitude_ += std::abs(term / divisor);
  ++terms_;
  coarse_ = coarse_ && divisor == 1 && term * 256 == std::trunc(term * 256);
}

// Multiples of 2^-8 add exactly below 2^16, in any order. Otherwise each addition errs by at most
// 2^-24 of the magnitude, and so do the few operations that make a term. A long sum gets no more
// than one of 256 terms: it is to be added in levels.
double Sum::Tolerance() const {
  if (coarse_ && magnitude_ < 0x1p16) return 0;
  return 0x1p-24 * (4 + std::min(terms_, 256)) * magnitude_;
}

Pooled Lookup(const HostTable& table, const HostFeature& feature) {
  const int64_t dim = table.dim;
  const auto weight = [&](int64_t i, int64_t c) -> double {
    return table.values.weights[feature.ids[i] * dim + c];
  };
  Pooled pooled{.output = std::vector<Sum>(feature.outputs() * dim)};
  for (int64_t bag = 0; bag < feature.outputs(); ++bag) {
    const std::vector<int64_t> members = Members(table, feature, bag);
    const double divisor = Divisor(feature, bag, members.size());
    for (int64_t c = 0; c < dim; ++c) {
      Sum& output = pooled.output[bag * dim + c];
      if (feature.pooling == Pooling::kNone) {
        output.Add(weight(bag, c));
      } else if (feature.pooling == Pooling::kMax) {
        int64_t best = -1;
        for (const int64_t i : members)
          best = best < 0 || weight(i, c) > weight(best, c) ? i : best;
        if (best >= 0) output.Add(weight(best, c));
        pooled.argmax.push_back(static_cast<int32_t>(best));
      } else {
        for (const int64_t i : members) output.Add(IdWeight(feature, i) * weight(i, c), divisor);
      }
    }
  }
  return pooled;
}

RowGradients SumGradients(const Scenario& scenario, int32_t table) {
  const HostTable& of = scenario.tables[table];
  const int64_t dim = of.dim;
  RowGradients rows;
  for (const HostFeature& feature : scenario.features) {
    if (feature.table != table) continue;
    std::vector<int32_t> argmax;
    if (feature.pooling == Pooling::kMax) argmax = Lookup(of, feature).argmax;
    for (int64_t bag = 0; bag < feature.outputs(); ++bag) {
      const std::vector<int64_t> members = Members(of, feature, bag);
      for (const int64_t i : members) {
        const int64_t id = feature.ids[i];
        const double divisor = Divisor(feature, bag, members.size()) *
                               (feature.row_frequencies.empty() ? 1 : feature.row_frequencies[id]);
        std::vector<Sum>& row = rows.try_emplace(id, dim).first->second;
        for (int64_t c = 0; c < dim; ++c) {
          if (feature.pooling == Pooling::kMax && argmax[bag * dim + c] != i) continue;
          row[c].Add(IdWeight(feature, i) * feature.gradient[bag * dim + c], divisor);
        }
      }
    }
  }
  return rows;
}

std::vector<Sum> IdWeightGradients(const HostTable& table, const HostFeature& feature) {
  std::vector<Sum> results(feature.ids.size());
  for (int64_t bag = 0; bag < feature.outputs(); ++bag) {
    for (const int64_t i : Members(table, feature, bag)) {
      for (int64_t c = 0; c < table.dim; ++c) {
        const double weight = table.values.weights[feature.ids[i] * table.dim + c];
        results[i].Add(weight * feature.gradient[bag * table.dim + c]);
      }
    }
  }
  return results;
}

// Algorithm 1 of McMahan et al. (2013), in its names.
static void StepFtrl(const Optimizer& o, double alpha, double g, double& w, double& n, double& z) {
  const double sigma = (std::sqrt(n + g * g) - std::sqrt(n)) / alpha;
  z += g - sigma * w;
  n += g * g;
  w = std::abs(z) <= o.l1
          ? 0
          : -(z - std::copysign(o.l1, z)) / ((o.beta + std::sqrt(n)) / alpha + o.l2);
}

Row Step(const HostTable& table, const TableValues& before, int64_t row,
         const std::vector<Sum>& gradient) {
  Row after{RowOf(before.weights, table.rows, row), RowOf(before.state, table.rows, row),
            RowOf(before.second_state, table.rows, row)};
  std::vector<double> g(table.dim);
  for (int64_t c = 0; c < table.dim; ++c) g[c] = gradient[c].value() * table.step.gradient_scale;
  const Optimizer& optimizer = table.optimizer;
  const double lr = table.step.lr;
  if (optimizer.kind == Optimizer::Kind::kRowwiseAdagrad) {
    StepRowwiseAdagrad(optimizer, lr, g, after.weights, after.state[0]);
    return after;
  }
  if (optimizer.kind == Optimizer::Kind::kFtrl) {
    for (int64_t c = 0; c < table.dim && lr != 0; ++c)
      StepFtrl(optimizer, lr, g[c], after.weights[c], after.state[c], after.second_state[c]);
    return after;
  }
  const double b1 = optimizer.beta1;
  const double b2 = optimizer.beta2;
  const auto t = static_cast<double>(table.step.number);
  const double correction = std::sqrt(1 - std::pow(b2, t)) / (1 - std::pow(b1, t));
  for (int64_t c = 0; c < table.dim; ++c) {
    const double decay = optimizer.weight_decay * after.weights[c];
    if (optimizer.weight_decay_mode == Optimizer::Decay::kL2) g[c] += decay;
    if (optimizer.weight_decay_mode == Optimizer::Decay::kDecoupled) after.weights[c] -= lr * decay;
    double direction = g[c];
    if (optimizer.kind == Optimizer::Kind::kAdagrad) {
      after.state[c] += g[c] * g[c];
      direction = g[c] / (std::sqrt(after.state[c]) + optimizer.eps);
    } else if (optimizer.kind == Optimizer::Kind::kAdam) {
      after.state[c] = b1 * after.state[c] + (1 - b1) * g[c];
      after.second_state[c] = b2 * after.second_state[c] + (1 - b2) * g[c] * g[c];
      direction = correction * after.state[c] / (std::sqrt(after.second_state[c]) + optimizer.eps);
    }
    after.weights[c] -= lr * direction;
  }
  return after;
}

}  // namespace embedshard::kernels::reference
