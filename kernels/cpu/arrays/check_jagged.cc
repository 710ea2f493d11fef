#include <algorithm>
#include <atomic>

#include "kernels/cpu/arrays/arrays.h"

namespace embedshard::kernels::cpu {
namespace {

bool TakeKey(const JaggedCheck& check, int32_t key, KeySummary& summary) {
  summary = {.ids = static_cast<int32_t>(check.ids.size())};
  if (!check.offsets.empty()) {
    for (int32_t i = 0; i <= check.bags; ++i) {
      if (!check.TakeOffset(key, i, summary.lengths)) return false;
    }
    summary.ids = static_cast<int32_t>(check.StartOf(key + 1) - check.StartOf(key));
  }
  const int64_t limit = check.id_limits[key];
  if (limit == kUnusedKey || summary.ids == 0) return true;

  const int64_t start = check.StartOf(key);
  const IndexOutput copy(const_cast<void*>(check.ids_copy.View(start, 0).data()),
                         check.ids_copy.wide());
  const IdCheck ids{.ids = check.ids.Slice(start, summary.ids),
                    .id_limit = limit,
                    .placement = {.keyed = limit == kAnyId},
                    .rows = copy};
  if (!CheckOnHost(ids).status.ok()) return false;
  if (check.id_weights == nullptr) return true;
  std::copy_n(check.id_weights + start, summary.ids, check.weights_copy + start);
  return CheckFinite({check.weights_copy + start, DType::kFloat32, 1, summary.ids}, "").ok();
}

}  // namespace

bool CheckJagged(const JaggedCheck& check, std::span<KeySummary> summaries, Workspace& workspace) {
  std::atomic<bool> passed = true;
  workspace.executor.Run(check.keys, check.ids.size() + check.offsets.size(),
                         [&](auto /*isa*/, int64_t key) {
                           if (!TakeKey(check, static_cast<int32_t>(key), summaries[key])) {
                             passed = false;
                           }
                         });
  return passed;
}

}  // namespace embedshard::kernels::cpu
