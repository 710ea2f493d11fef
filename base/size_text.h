#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace embedshard {

// As in "1.5 GiB".
inline std::string BytesText(int64_t bytes) {
  auto value = static_cast<double>(bytes);
  if (value < 1024) return absl::StrCat(bytes, " B");
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    value /= 1024;
    if (value < 1024) return absl::StrFormat("%.1f %s", value, unit);
  }
  return absl::StrFormat("%.1f TiB", value / 1024);
}

}  // namespace embedshard
