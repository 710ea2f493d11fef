#pragma once

#include <source_location>
#include <string>

// Prints the place of a check that fails, and makes the program fail at its end.
void Check(bool holds, std::source_location where = std::source_location::current());

void CheckTypes();
// On an empty fleet of two shards with a checkpoint directory. Writes a file in `folder`.
void CheckCalls(const std::string& addresses, const std::string& folder);
