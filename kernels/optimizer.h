// The optimizers' settings.
#pragma once

#include <cstdint>

namespace embedshard {

// A kind ignores the fields that its rule does not name. docs/semantics.md has the rules.
struct Optimizer {
  enum class Kind : uint8_t { kRowwiseAdagrad, kAdagrad, kSgd, kAdam, kFtrl };
  enum class Decay : uint8_t { kNone, kL2, kDecoupled };

  // These have FBGEMM's defaults for row-wise Adagrad, and torch.optim's for the rest.
  static Optimizer RowwiseAdagrad(float lr = 0.01F) { return {.lr = lr}; }
  static Optimizer Adagrad(float lr = 0.01F) {
    return {.kind = Kind::kAdagrad, .lr = lr, .eps = 1e-10F};
  }
  static Optimizer Sgd(float lr = 0.001F) { return {.kind = Kind::kSgd, .lr = lr}; }
  static Optimizer Adam(float lr = 0.001F) { return {.kind = Kind::kAdam, .lr = lr}; }
  static Optimizer Ftrl(float lr = 0.01F) { return {.kind = Kind::kFtrl, .lr = lr, .beta = 1}; }

  bool operator==(const Optimizer&) const = default;

  Kind kind = Kind::kRowwiseAdagrad;
  float lr = 0.01F;                        // For an update that names no learning rate.
  float eps = 1e-8F;                       // Both Adagrads and Adam. Must be positive.
  float initial_accumulator = 0;           // Both Adagrads and FTRL.
  float weight_decay = 0;                  // Of the rows that a step names.
  Decay weight_decay_mode = Decay::kNone;  // With kNone there is no decay.
  float max_norm = 0;                      // Row-wise Adagrad: clips after the step. 0 is off.
  float beta1 = 0.9F;                      // Adam.
  float beta2 = 0.999F;                    // Adam.
  float l1 = 0;                            // FTRL, as are the next two.
  float l2 = 0;
  float beta = 0;
};

}  // namespace embedshard
