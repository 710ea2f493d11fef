// Programs may include this path, which a release has had. New ones need only client.h.
#pragma once

#include "base/status_macros.h"  // IWYU pragma: export
