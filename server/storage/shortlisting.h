// Keeps directories' shortlists, and frees slots from them. All the directories of a call share its
// launches and its waits. A lack of memory only clears the lists, so every failure is the device's.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "server/storage/directory.h"
#include "wire/work.h"

namespace embedshard::server {

// One of a directory's lists, after step `now`.
struct ListAt {
  Directory* directory = nullptr;
  Shortlist* list = nullptr;
  int64_t now = 0;
};

// The most entries that a list is filled with.
int64_t ShortlistLength(const Directory& directory, const kernels::Backend& backend);

// Searches the directories, which have some slots in use.
absl::Status FillShortlists(std::span<const ListAt> lists, wire::Work& work);

// Call it whenever slots have been touched.
struct Touched {
  Directory* directory = nullptr;
  kernels::SlotList slots;
  int64_t now = 0;
};
absl::Status NoteTouched(std::span<const Touched> touched, wire::Work& work);

// Frees up to `wanted` slots in the order of a list that is ready, and stops at the first that has
// been used since step `latest`. By frequency, it passes over the slots of step `now`.
struct Taking {
  ListAt from;
  int64_t wanted = INT64_MAX;
  int64_t latest = INT64_MAX;
};
absl::Status TakeFromShortlists(std::span<const Taking> takings, wire::Work& work);

}  // namespace embedshard::server
