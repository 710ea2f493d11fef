// The C++ client: link `embedshard::client`, and start from Fleet::Connect. This is the one header
// to include. Those that it includes may move in any release.
#pragma once

#include "client/fleet.h"           // IWYU pragma: export
#include "client/writer.h"          // IWYU pragma: export
#include "kernels/status_macros.h"  // IWYU pragma: export
