#include "kernels/plan_pool.h"

namespace embedshard::kernels {

std::shared_ptr<Plan> PlanPool::Borrow(Backend& backend) {
  const MutexLock lock(mutex_);
  if (idle_.empty()) idle_.push_back(backend.NewPlan());
  Plan* const plan = idle_.back().release();
  idle_.pop_back();
  return {plan, [this](Plan* returned) {
            const MutexLock returning(mutex_);
            idle_.emplace_back(returned);
          }};
}

void PlanPool::Clear() {
  std::vector<std::unique_ptr<Plan>> freed;
  const MutexLock lock(mutex_);
  freed.swap(idle_);
}

}  // namespace embedshard::kernels
