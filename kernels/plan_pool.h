#pragma once

#include <memory>
#include <vector>

#include "base/mutex.h"
#include "kernels/backend.h"

namespace embedshard::kernels {

// Plans keep their memory, so they are reused. Any thread may return one, and it must outlive them.
class PlanPool {
 public:
  std::shared_ptr<Plan> Borrow(Backend& backend);
  void Clear();

 private:
  Mutex mutex_;
  std::vector<std::unique_ptr<Plan>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::kernels
