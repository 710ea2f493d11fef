// How `embedshard` shows things.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "embedshard/client/table.h"

namespace embedshard::cli {

using Line = std::vector<std::string>;

// Prints lines in columns. The first has every column; others may stop short.
void PrintColumns(const std::vector<Line>& lines);

std::string TimeText(int64_t seconds_since_1970);
std::string JsonString(std::string_view text);

// Prints a line to standard error every two seconds, so a short operation prints none.
Progress ProgressLines(std::string verb);

}  // namespace embedshard::cli
