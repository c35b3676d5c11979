#pragma once

#include "base/json.h"

// What a JSON Schema's "$ref" points to inside `root`, as in "#/$defs/name". NULL for any other reference.
const Json *schema_reference_target(const Json *root, Str reference);
