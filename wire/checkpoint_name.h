#pragma once

#include <algorithm>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace embedshard {

inline constexpr size_t kLongestPlainName = 128;

// True for a name that stays within its folder on any file system.
inline bool IsPlainName(absl::string_view name) {
  return !name.empty() && name.size() <= kLongestPlainName && absl::ascii_isalnum(name[0]) &&
         std::ranges::all_of(name, [](char c) {
           return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
         });
}

inline absl::Status CheckPlainName(const char* what, const std::string& name) {
  if (IsPlainName(name)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("got the ", what, " '", absl::CHexEscape(name.substr(0, kLongestPlainName + 1)),
                   "', want 1 to ", kLongestPlainName,
                   " letters, digits, '.', '_' and '-', beginning with a letter or a digit"));
}

inline absl::Status CheckCheckpointName(const std::string& name) {
  return CheckPlainName("checkpoint name", name);
}

inline absl::Status CheckNamespace(const std::string& space) {
  return space.empty() ? absl::OkStatus() : CheckPlainName("namespace", space);
}

}  // namespace embedshard
