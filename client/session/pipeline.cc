#include "client/session/pipeline.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "client/carriers/interruption.h"
#include "client/transport/fork.h"

namespace embedshard::client {
namespace {

bool HasEnded(const Pipeline::Handle& task) {
  return task->result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

std::vector<Pipeline::Handle> Pipeline::Pending(Kind kind) {
  std::erase_if(tasks_, [](const Handle& task) {
    return HasEnded(task) &&
           (task->kind == Kind::kLookup || task->reported || task->result.get().ok());
  });
  std::vector<Handle> pending = tasks_;
  std::erase_if(pending, [&](const Handle& task) { return task->kind != kind; });
  return pending;
}

bool Pipeline::Turn::has_come() const { return std::ranges::all_of(earlier_, HasEnded); }

void Pipeline::Turn::Await() const {
  for (const Handle& task : earlier_) task->result.wait();
}

Pipeline::Handle Pipeline::Start(Kind kind, std::function<absl::Status()> work) {
  return StartAtOnce(kind, [work = std::move(work)](const Turn& turn) {
    turn.Await();
    return work();
  });
}

Pipeline::Handle Pipeline::StartAtOnce(Kind kind, std::function<absl::Status(const Turn&)> work) {
  const auto promise = std::make_shared<std::promise<absl::Status>>();
  const Handle task(new Task{kind, promise->get_future()});
  const MutexLock lock(mutex_);
  threads_.Post([promise, work = std::move(work),
                 turn = Turn(Pending(kind == Kind::kStep ? Kind::kLookup : Kind::kStep))] {
    promise->set_value(work(turn));
  });
  tasks_.push_back(task);
  return task;
}

absl::Status Pipeline::Await(const Task& task, const std::function<bool()>& interrupted) {
  while (task.result.wait_for(kInterruptionInterval) != std::future_status::ready) {
    if (interrupted && interrupted()) return Interrupted();
  }
  return absl::OkStatus();
}

absl::Status Pipeline::Collect(Task& task, const std::function<bool()>& interrupted) {
  ES_RETURN_IF_ERROR(Await(task, interrupted));
  return task.reported.exchange(true) ? absl::OkStatus() : task.result.get();
}

absl::Status Pipeline::AwaitAll(Kind kind, const std::function<bool()>& interrupted) {
  ES_RETURN_IF_ERROR(CheckNotForked());
  MutexLock lock(mutex_);
  const std::vector<Handle> pending = Pending(kind);
  lock.unlock();
  for (const Handle& task : pending) {
    ES_RETURN_IF_ERROR(kind != Kind::kLookup ? Collect(*task, interrupted)
                                             : Await(*task, interrupted));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::client
