// Early returns for absl::Status, which the Abseil that distributions ship does not provide.
#pragma once

#include <utility>

#include "absl/status/status.h"

#define ES_RETURN_IF_ERROR(expression)                            \
  do {                                                            \
    if (absl::Status es_status = (expression); !es_status.ok()) { \
      return es_status;                                           \
    }                                                             \
  } while (false)

#define ES_CONCAT_INNER(a, b) a##b
#define ES_CONCAT(a, b) ES_CONCAT_INNER(a, b)

// ES_ASSIGN_OR_RETURN(Buffer buffer, backend.Allocate(...));
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ES_ASSIGN_OR_RETURN(target, expression)        \
  auto ES_CONCAT(es_result_, __LINE__) = (expression); \
  if (!ES_CONCAT(es_result_, __LINE__).ok()) {         \
    return ES_CONCAT(es_result_, __LINE__).status();   \
  }                                                    \
  target = *std::move(ES_CONCAT(es_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
