#include "ops/portable/portable.h"
