#include "client/cli/text.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/size_text.h"

namespace embedshard::cli {

void PrintColumns(const std::vector<Line>& lines) {
  std::vector<int> widths(lines[0].size());
  for (const Line& line : lines) {
    for (size_t i = 0; i < line.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(line[i].size()));
    }
  }
  for (const Line& line : lines) {
    std::string text;
    for (size_t i = 0; i < line.size(); ++i)
      absl::StrAppendFormat(&text, "%-*s  ", widths[i], line[i]);
    absl::PrintF("%s\n", absl::StripTrailingAsciiWhitespace(text));
  }
}

std::string TimeText(int64_t seconds_since_1970) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::FromUnixSeconds(seconds_since_1970),
                          absl::UTCTimeZone());
}

std::string JsonString(std::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      absl::StrAppendFormat(&json, "\\u%04x", c);
    } else {
      json += c;
    }
  }
  return json + '"';
}

Progress ProgressLines(std::string verb) {
  return [verb = std::move(verb), last = absl::Now()](int64_t done, int64_t total) mutable {
    if (absl::Now() - last < absl::Seconds(2)) return;
    last = absl::Now();
    absl::FPrintF(stderr, "%s %s of %s\n", verb, BytesText(done), BytesText(total));
  };
}

}  // namespace embedshard::cli
