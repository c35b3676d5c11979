// Rotary position frequencies, with the scalings that stretch a context.
#pragma once

#include "model/loader.h"

Rope load_rope(Loader *loader);
