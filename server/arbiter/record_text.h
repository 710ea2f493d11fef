// A record as an arbiter stores it: JSON, so that an operator can read it.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "embedshard/v1/replica.pb.h"
#include "google/protobuf/util/json_util.h"

namespace embedshard::server {

inline std::string TextOf(const v1::ReplicaRecord& record) {
  std::string text;
  static_cast<void>(google::protobuf::util::MessageToJsonString(record, &text));  // Only numbers.
  return text;
}

// `place` names where it was read.
inline absl::StatusOr<v1::ReplicaRecord> ParseRecord(const std::string& text,
                                                     const std::string& place) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  v1::ReplicaRecord record;
  if (google::protobuf::util::JsonStringToMessage(text, &record, options).ok() &&
      record.version() > 0 && record.term() > 0 && record.primary().incarnation() != 0) {
    return record;
  }
  return absl::DataLossError(absl::StrCat(place, " is not a record of a shard's copies"));
}

}  // namespace embedshard::server
