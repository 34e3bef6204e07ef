// Precompiled with -Db_pch=true.
#include "tests/check.h"
