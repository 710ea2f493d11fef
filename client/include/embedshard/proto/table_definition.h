// Programs may include this path, which a release has had. New ones need only client.h.
#pragma once

#include "table/definition.h"  // IWYU pragma: export
