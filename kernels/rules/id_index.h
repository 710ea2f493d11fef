#pragma once

#include <cstdint>

#include "kernels/host_device.h"
#include "kernels/rules/atomics.h"
#include "kernels/rules/random.h"

namespace embedshard::kernels {

// Random for each process, so that nobody can choose ids that collide. No result depends on it.
uint64_t HashSalt();

EMBEDSHARD_HOST_DEVICE uint64_t HashOf(int64_t id, uint64_t salt) {
  return Mix(static_cast<uint64_t>(id) ^ salt);
}

// Where the search for an id starts in a hash table of `size` entries.
EMBEDSHARD_HOST_DEVICE uint32_t FirstProbe(int64_t id, uint64_t salt, uint32_t size) {
  return static_cast<uint32_t>(((HashOf(id, salt) >> 32) * size) >> 32);
}

// A hash table from ids to the slots that hold them, with linear probing. An entry holds a slot's
// number, so every 64-bit value can be an id. Its spare bits hold some of the id's hash, which
// saves a search from reading most other ids. Some entry is always empty. One kernel may find,
// insert or erase, but may not mix them.
struct IdIndex {
  static constexpr uint32_t kEmpty = 0xFFFFFFFFU;
  static constexpr uint32_t kErased = 0xFFFFFFFEU;
  static constexpr int32_t kMissing = -1;

  EMBEDSHARD_HOST_DEVICE int32_t Find(int64_t id) const {
    const uint32_t tag = TagOf(id);
    for (uint32_t at = FirstProbe(id, salt, size);; at = Next(at)) {
      const uint32_t entry = entries[at];
      if (entry == kEmpty) return kMissing;
      const uint32_t slot = entry ^ tag;
      if (entry != kErased && slot <= slot_mask && ids[slot] == id) {
        return static_cast<int32_t>(slot);
      }
    }
  }

  // ids[slot] must not be in the table yet.
  EMBEDSHARD_HOST_DEVICE void Insert(uint32_t slot) const {
    const uint32_t entry = slot | TagOf(ids[slot]);
    for (uint32_t at = FirstProbe(ids[slot], salt, size);; at = Next(at)) {
      const uint32_t held = AtomicLoad(entries + at);
      if (held >= kErased && AtomicSwapIf(entries + at, held, entry) == held) return;
    }
  }

  // The slot must be in the table.
  EMBEDSHARD_HOST_DEVICE void Erase(uint32_t slot) const {
    const uint32_t entry = slot | TagOf(ids[slot]);
    uint32_t at = FirstProbe(ids[slot], salt, size);
    while (AtomicLoad(entries + at) != entry) at = Next(at);
    AtomicStore(entries + at, kErased);
  }

  EMBEDSHARD_HOST_DEVICE uint32_t TagOf(int64_t id) const {
    return static_cast<uint32_t>(HashOf(id, salt)) & ~slot_mask;
  }
  EMBEDSHARD_HOST_DEVICE uint32_t Next(uint32_t at) const { return at + 1 == size ? 0 : at + 1; }

  uint32_t* entries = nullptr;
  int64_t* ids = nullptr;  // Of each slot.
  uint64_t salt = 0;
  uint32_t size = 0;
  uint32_t slot_mask = 0xFFFFFFFFU;  // Low bits. It is at least 2 more than any slot.
};

}  // namespace embedshard::kernels
