// From a status to a Python exception.
#pragma once

#include <exception>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace embedshard::python {

// Reaches Python as an embedshard.Error.
struct Failure : std::exception {
  explicit Failure(absl::Status cause) : status(std::move(cause)) {}

  absl::Status status;
};

inline Failure BadInput(const std::string& message) {
  return Failure(absl::InvalidArgumentError(message));
}

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw Failure(status);
}

template <typename T>
T ValueOf(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

void RegisterErrors();

}  // namespace embedshard::python
