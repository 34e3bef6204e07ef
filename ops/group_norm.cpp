#include "ops/group_norm.h"
