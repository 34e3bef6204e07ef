#include "ops/resize.h"
