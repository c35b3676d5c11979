// What the delta rule's kernels begin with.
#include "backend/portable/kernels/delta/arguments.h"
#include "backend/portable/kernels/operand.h"
#include "backend/portable/kernels/softplus.h"
#include "backend/portable/kernels/spans.h"

CONSTANT(0, KEY_HEADS, 16u);
CONSTANT(1, VALUE_HEADS, 48u);
CONSTANT(2, TILED_HEADS, 0u);
CONSTANT(4, GATES_BY_SIGMOID, 0u);

DERIVED uint TEAM = DELTA_HEAD / 4u;
DERIVED uint TEAMS = THREADS / TEAM;
DERIVED uint SHARES = MIN(SUBGROUP_SIZE, 8u); // the lanes that hold one row of a matrix
DERIVED uint SHARE_QUADS = TEAM / SHARES;
