// What the programs add to Abseil's flags: sizes with units, and errors that show the form wanted.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace embedshard {

// A flag's type for a size: a number of bytes, or one with a unit. Units are as in Kubernetes, with
// an optional B and in either case: 8Gi and 8GiB are 8 x 2^30, and 8G and 8GB are 8 x 10^9.
struct ByteSize {
  int64_t bytes = 0;
};
bool AbslParseFlag(absl::string_view text, ByteSize* size, std::string* error);
std::string AbslUnparseFlag(ByteSize size);

// Sets the flags, and returns the other arguments. A value that is not of its flag's form is
// INVALID_ARGUMENT. Ends the process after --help, --version or a flag that is unknown.
absl::StatusOr<std::vector<std::string>> ParseCommandLine(int argc, char** argv);

}  // namespace embedshard
