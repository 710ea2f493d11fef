#include <algorithm>
#include <cstdint>
#include <variant>

#include "kernels/cpu/arrays/arrays.h"

namespace embedshard::kernels::cpu {

void Run(std::span<const Operation> operations, Workspace& workspace) {
  constexpr int64_t kStep = 16384;
  for (const Operation& any : operations) {
    std::visit(
        [&](const auto& operation) {
          const int64_t count = operation.count();
          workspace.executor.pool().Run((count + kStep - 1) / kStep, [&](int64_t task) {
            const auto own = operation;  // Which no store can change.
            for (int64_t i = task * kStep; i < std::min((task + 1) * kStep, count); ++i) own(i);
          });
        },
        any);
  }
}

}  // namespace embedshard::kernels::cpu
