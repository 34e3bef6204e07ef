#include "nn/attention.h"
