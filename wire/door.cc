#include "wire/door.h"

#include <map>

#include "base/mutex.h"

namespace embedshard::wire {
namespace {

struct Doors {
  Mutex mutex;
  std::map<uint64_t, std::weak_ptr<Door>> by_key ABSL_GUARDED_BY(mutex);
};

// Never destroyed, as threads may outlast statics.
Doors& TheDoors() {
  static auto* const doors = new Doors;
  return *doors;
}

}  // namespace

void ListDoor(uint64_t key, const std::shared_ptr<Door>& door) {
  Doors& doors = TheDoors();
  const MutexLock lock(doors.mutex);
  std::erase_if(doors.by_key, [](const auto& entry) { return entry.second.expired(); });
  doors.by_key[key] = door;
}

std::shared_ptr<Door> FindDoor(uint64_t key) {
  Doors& doors = TheDoors();
  const MutexLock lock(doors.mutex);
  const auto found = doors.by_key.find(key);
  return found == doors.by_key.end() ? nullptr : found->second.lock();
}

}  // namespace embedshard::wire
