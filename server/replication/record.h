// Questions about the arbiter's record, and the changes that copies make to it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "embedshard/v1/replica.pb.h"

namespace embedshard::server {

using Record = v1::ReplicaRecord;

inline std::vector<v1::Copy> CopiesIn(const Record& record) {
  std::vector<v1::Copy> copies(record.backups().begin(), record.backups().end());
  if (record.version() > 0) copies.insert(copies.begin(), record.primary());
  return copies;
}

inline bool Names(const Record& record, uint64_t incarnation) {
  return std::ranges::count(CopiesIn(record), incarnation, &v1::Copy::incarnation) > 0;
}

// The next version, which lacks this backup if it is one.
inline Record Without(const Record& record, uint64_t incarnation) {
  Record next = record;
  next.set_version(record.version() + 1);
  next.clear_backups();
  for (const v1::Copy& backup : record.backups()) {
    if (backup.incarnation() != incarnation) *next.add_backups() = backup;
  }
  return next;
}

inline Record With(const Record& record, const v1::Copy& backup) {
  Record next = Without(record, backup.incarnation());
  *next.add_backups() = backup;
  return next;
}

// The next term, which leaves the old primary out.
inline Record LedBy(const Record& record, const v1::Copy& primary) {
  Record next = Without(record, primary.incarnation());
  next.set_term(record.term() + 1);
  *next.mutable_primary() = primary;
  return next;
}

}  // namespace embedshard::server
