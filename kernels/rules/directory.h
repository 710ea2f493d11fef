// The operations on a directory, which says which id each slot of a table holds and how it has been
// used. operations.h says what an operation is. Which slot an id gets varies from run to run.
#pragma once

#include <cstdint>

#include "kernels/host_device.h"
#include "kernels/rules/atomics.h"
#include "kernels/rules/id_index.h"
#include "kernels/rules/ids.h"
#include "kernels/rules/random.h"
#include "kernels/views.h"

namespace embedshard::kernels {

// Side by side, so that touching a slot costs one access to memory.
struct alignas(8) SlotUsage {
  uint32_t stamp;  // When it was last touched, on a clock that may wrap.
  uint32_t uses;   // 0 in a free slot, otherwise 1 more than its count of uses.
};

struct DirectoryView {
  EMBEDSHARD_HOST_DEVICE bool IsFree(int64_t slot) const { return usage[slot].uses == 0; }
  // Puts the slot `place` entries above the top of the stack. Its id and its row stay as they are.
  EMBEDSHARD_HOST_DEVICE void Free(int32_t slot, int64_t place) const {
    index.Erase(slot);
    usage[slot].uses = 0;
    free_slots[free_count + place] = slot;
  }

  IdIndex index;
  SlotUsage* usage = nullptr;
  int32_t* free_slots = nullptr;  // A stack.
  int32_t slots = 0;
  int32_t free_count = 0;
};

// The ids of a list that a directory lacks, in no fixed order.
struct MissingIds {
  int64_t* ids = nullptr;
  int32_t* places = nullptr;  // In the list.
  int32_t* slots = nullptr;   // Those that they have been lent.
};

// Makes the slots from `first` on free. The stack grows by as many.
struct AddSlots {
  int64_t count() const { return directory.slots - first; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const auto slot = static_cast<int32_t>(directory.slots - 1 - i);
    directory.usage[slot].uses = 0;
    directory.free_slots[directory.free_count + i] = slot;
  }

  DirectoryView directory;
  int32_t first = 0;
};

// Fills an index whose entries are all empty.
struct IndexSlots {
  int64_t count() const { return directory.slots; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t slot) const {
    if (!directory.IsFree(slot)) directory.index.Insert(static_cast<uint32_t>(slot));
  }

  DirectoryView directory;
};

// Finds the slot of each of some distinct ids, and lists those that have none.
struct FindIds {
  int64_t count() const { return ids.size(); }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    if (id_count != nullptr && i >= *id_count) return;
    slots[i] = trust_found && found[i] != IdIndex::kMissing ? found[i] : index.Find(ids[i]);
    if (found != nullptr) found[i] = slots[i];
    if (slots[i] != IdIndex::kMissing) return;
    const int32_t place = AtomicAdd(missing_count, 1);
    missing.ids[place] = ids[i];
    missing.places[place] = static_cast<int32_t>(i);
  }

  IdIndex index;
  IndexView ids;
  int32_t* slots = nullptr;
  MissingIds missing;
  int32_t* missing_count = nullptr;
  // Optional: keeps the results. A later search may trust them, if no slot has been released since.
  int32_t* found = nullptr;
  bool trust_found = false;
  // Optional: only this many of `ids` count. It may be the result of work that is still queued.
  const int32_t* id_count = nullptr;
};

// Lists those of some ids that have slots, in no fixed order.
struct FindPresent {
  int64_t count() const { return ids.size(); }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const int32_t slot = index.Find(ids[i]);
    if (slot == IdIndex::kMissing) return;
    const int32_t at = AtomicAdd(found, 1);
    slots[at] = slot;
    places[at] = static_cast<int32_t>(i);
  }

  IdIndex index;
  IndexView ids;
  int32_t* found = nullptr;
  int32_t* slots = nullptr;
  int32_t* places = nullptr;  // In `ids`.
};

// Gives each missing id a slot from the top of the stack. The slot stays free until InsertIds.
struct LendSlots {
  int64_t count() const { return missing_count; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const int32_t slot = directory.free_slots[directory.free_count - 1 - i];
    directory.index.ids[slot] = missing.ids[i];
    slots[missing.places[i]] = missing.slots[i] = slot;
  }

  DirectoryView directory;
  int32_t* slots = nullptr;
  MissingIds missing;
  int32_t missing_count = 0;
};

// Says which missing ids may keep their slots. By default all may.
struct Admission {
  EMBEDSHARD_HOST_DEVICE bool Admits(int64_t i, int64_t id) const {
    if (never.Is(id)) return false;
    return candidates == nullptr || candidates[candidate_slots[i]].uses >= after;
  }

  // The directory that counts sightings, and each missing id's slot there, before this sighting.
  const SlotUsage* candidates = nullptr;
  const int32_t* candidate_slots = nullptr;
  uint32_t after = 2;  // Sightings, this one included. At least 2.
  MaybeId never;
};

struct CountAdmitted {
  int64_t count() const { return missing_count; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    if (admission.Admits(i, missing.ids[i])) AtomicAdd(admitted, 1);
  }

  MissingIds missing;
  int32_t missing_count = 0;
  Admission admission;
  int32_t* admitted = nullptr;
};

// Takes the lent slots off the stack, and puts back those whose ids are not admitted.
struct InsertIds {
  int64_t count() const { return missing_count; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const int32_t slot = missing.slots[i];
    if (admission.Admits(i, missing.ids[i])) {
      directory.usage[slot].uses = 1;
      directory.index.Insert(slot);
    } else {
      directory.free_slots[directory.free_count - missing_count + AtomicAdd(put_back, 1)] = slot;
    }
  }

  DirectoryView directory;
  MissingIds missing;
  int32_t missing_count = 0;
  Admission admission;
  int32_t* put_back = nullptr;
};

// Stamps those of some distinct slots that are not free, and adds to their uses.
struct TouchSlots {
  int64_t count() const { return slot_count; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const int32_t slot = slots[i];
    const uint64_t before = directory.usage[slot].uses;
    if (before == 0) return;
    const uint64_t total = before + (own_uses != nullptr ? own_uses[i] : uses);
    directory.usage[slot] = {own_stamps != nullptr ? own_stamps[i] : now,
                             total > UINT32_MAX ? UINT32_MAX : static_cast<uint32_t>(total)};
  }

  DirectoryView directory;
  const int32_t* slots = nullptr;
  int64_t slot_count = 0;
  uint32_t now = 0;
  uint32_t uses = 0;
  // Optional: a value for each slot, in place of the two above.
  const uint32_t* own_stamps = nullptr;
  const uint32_t* own_uses = nullptr;
};

// The order of eviction, lowest first: by uses if `by_frequency`, then by stamp, then by a hash of
// the id. Slots that were touched `now` come last. Ranks compare word by word.
struct Ranking {
  static constexpr int kWords = 3;
  struct Rank {
    uint64_t words[kWords] = {};
  };

  EMBEDSHARD_HOST_DEVICE uint64_t Word(const DirectoryView& directory, int64_t slot,
                                       int word) const {
    if (word == 2) return Mix(static_cast<uint64_t>(directory.index.ids[slot]));
    if (word == 0 && !by_frequency) return 0;
    const uint32_t age = now - directory.usage[slot].stamp;
    if (word == 1) return age < ceiling ? ceiling - age : 0;
    if (age == 0) return ceiling;
    return directory.usage[slot].uses < ceiling ? directory.usage[slot].uses : ceiling - 1;
  }

  EMBEDSHARD_HOST_DEVICE bool AtMost(const DirectoryView& directory, int64_t slot,
                                     const Rank& last) const {
    for (int w = 0; w < kWords; ++w) {
      const uint64_t word = Word(directory, slot, w);
      if (word != last.words[w]) return word < last.words[w];
    }
    return true;
  }

  uint32_t now = 0;
  uint32_t ceiling = 1;  // The largest value of the first two words. More than any age or uses.
  bool by_frequency = false;
};

// One pass of a radix selection. Among the slots whose ranks agree with `prefix` above a digit, it
// counts how many have each value of that digit.
struct CountRanks {
  static constexpr int kDigitBits = 11;
  static constexpr int kBuckets = 1 << kDigitBits;

  // The slot's digit, or -1 if it is not among them.
  EMBEDSHARD_HOST_DEVICE int Bucket(int64_t slot) const {
    if (directory.IsFree(slot)) return -1;
    uint64_t difference = 0;
    for (int w = 0; w < Ranking::kWords; ++w) {
      difference = ranking.Word(directory, slot, w) ^ prefix.words[w];
      if (w == word) break;
      if (difference != 0) return -1;
    }
    return difference >> shift < kBuckets ? static_cast<int>(difference >> shift) : -1;
  }

  int64_t count() const { return directory.slots; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t slot) const {
    if (const int bucket = Bucket(slot); bucket >= 0) AtomicAdd(buckets + bucket, 1);
  }

  DirectoryView directory;
  Ranking ranking;
  Ranking::Rank prefix;  // Zero from the digit on.
  int word = 0;
  int shift = 0;
  int32_t* buckets = nullptr;
};

// Some distinct slots of a directory, or all of them.
struct SlotList {
  EMBEDSHARD_HOST_DEVICE int32_t operator[](int64_t i) const {
    return slots != nullptr ? slots[i] : static_cast<int32_t>(i);
  }
  int64_t size(const DirectoryView& directory) const {
    return slots != nullptr ? count : directory.slots;
  }

  const int32_t* slots = nullptr;  // Null means all.
  int64_t count = 0;
};

// Frees each slot that meets any of three tests.
struct ReleaseSlots {
  EMBEDSHARD_HOST_DEVICE bool Goes(int64_t slot) const {
    if (age != 0 && ranking.now - directory.usage[slot].stamp >= age) return true;
    if (uses != 0 && directory.usage[slot].uses > uses) return true;
    return ranked && ranking.AtMost(directory, slot, last);
  }

  int64_t count() const { return among.size(directory); }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const int32_t slot = among[i];
    if (directory.IsFree(slot) || !Goes(slot)) return;
    if (used_count != nullptr && directory.usage[slot].uses > 1) {
      const int32_t place = AtomicAdd(used_count, 1);
      used_slots[place] = slot;
      used_ids[place] = directory.index.ids[slot];
    }
    directory.Free(slot, AtomicAdd(released, 1));
  }

  DirectoryView directory;
  SlotList among;
  Ranking ranking;
  uint32_t age = 0;     // Unless 0: it is at least this old.
  uint32_t uses = 0;    // Unless 0: it has had at least this many.
  bool ranked = false;  // If set: its rank is at most `last`.
  Ranking::Rank last;
  int32_t* released = nullptr;
  // Optional: lists those of them that have had any use.
  int32_t* used_count = nullptr;
  int32_t* used_slots = nullptr;
  int64_t* used_ids = nullptr;
};

// Frees some distinct slots, none of which is free.
struct FreeSlots {
  int64_t count() const { return slot_count; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const { directory.Free(slots[i], i); }

  DirectoryView directory;
  const int32_t* slots = nullptr;
  int64_t slot_count = 0;
};

// What a slot held at some time.
struct SlotRecord {
  int64_t id;
  SlotUsage usage;
  int32_t slot;
};

// Writes what each of some slots holds. One that has just been freed still has its id.
struct ReadSlots {
  int64_t count() const { return slots.size(); }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const auto slot = static_cast<int32_t>(slots[i]);
    records[i] = {directory.index.ids[slot], directory.usage[slot], slot};
  }

  DirectoryView directory;
  IndexView slots;
  SlotRecord* records = nullptr;
};

// Counts the slots whose ranks are at most `last`, and records as many as there is room for.
struct RecordSlots {
  int64_t count() const { return among.size(directory); }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const int32_t slot = among[i];
    if (directory.IsFree(slot) || !ranking.AtMost(directory, slot, last)) return;
    const int32_t place = AtomicAdd(found, 1);
    if (place < room) records[place] = {directory.index.ids[slot], directory.usage[slot], slot};
  }

  DirectoryView directory;
  SlotList among;
  Ranking ranking;
  Ranking::Rank last;
  int32_t* found = nullptr;
  SlotRecord* records = nullptr;  // In no fixed order.
  int64_t room = 0;
};

// Writes each record's slot if that still holds the same, and otherwise IdIndex::kMissing.
struct ConfirmRecords {
  int64_t count() const { return record_count; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const SlotRecord record = records[i];
    const SlotUsage usage = directory.usage[record.slot];
    const bool same = usage.stamp == record.usage.stamp && usage.uses == record.usage.uses &&
                      directory.index.ids[record.slot] == record.id;
    slots[i] = same ? record.slot : IdIndex::kMissing;
  }

  DirectoryView directory;
  const SlotRecord* records = nullptr;
  int64_t record_count = 0;
  int32_t* slots = nullptr;
};

}  // namespace embedshard::kernels
