// A share of something, as a whole number, so that the host and the kernels divide it alike.
#pragma once

#include "base/common.h"

enum { WHOLE_SHARE = 1024 };

// Rounded to the nearest. `count` is below 2^21.
PORTABLE_INLINE int share_part(int count, int share) {
    return (count * share + WHOLE_SHARE / 2) / WHOLE_SHARE;
}
