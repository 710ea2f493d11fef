#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace embedshard::wire {

// gRPC 1.51 aborts the process if a certificate or a key that it watches becomes empty. This
// returns a path for it to watch instead, which follows the file at `path` within a second, but
// keeps its last contents while that file is missing or is not PEM. `complain` is then told, once.
//
// Fails, naming `what`, if the file is so now. A mirror lasts as long as the process, as gRPC may
// watch it after its channels are gone. Any thread may call this.
absl::StatusOr<std::string> MirrorPem(const std::string& path, const char* what,
                                      std::function<void(const absl::Status&)> complain = nullptr);

// The text of a PEM file.
absl::StatusOr<std::string> ReadPem(const std::string& path, const char* what);

}  // namespace embedshard::wire
