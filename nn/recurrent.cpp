#include "nn/recurrent.h"
