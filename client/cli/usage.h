// Which commands there are, and the arguments and flags that each takes.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace embedshard::cli {

const char* Usage();

// Whether `words` are a command and its arguments.
bool IsCommand(const std::vector<std::string>& words);

// The flags that are for this command, and not for all.
std::set<std::string> FlagsOf(const std::string& command);

// The names of the flags among a program's arguments.
std::set<std::string> TypedFlags(std::span<char* const> arguments);

// Warns of other commands' flags, and refuses those that would have narrowed what is changed.
absl::Status CheckFlags(const std::string& command, const std::set<std::string>& typed);

}  // namespace embedshard::cli
