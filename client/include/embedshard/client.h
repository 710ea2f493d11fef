// The C++ client: link `embedshard::client`, and start from Fleet::Connect. This is the one header
// that a program needs.
#pragma once

#include "base/status_macros.h"                  // IWYU pragma: export
#include "embedshard/client/fleet.h"             // IWYU pragma: export
#include "embedshard/client/saved_checkpoint.h"  // IWYU pragma: export
#include "embedshard/client/writer.h"            // IWYU pragma: export
