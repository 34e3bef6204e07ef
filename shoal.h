// All of shoal's public API.
#pragma once

#include "engine/autograd.h"
#include "engine/random.h"
#include "engine/tensor.h"
#include "nn/init.h"
#include "nn/layers.h"
#include "nn/sequential.h"
#include "ops/conv.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/loss.h"
#include "ops/math.h"
#include "ops/matmul.h"
#include "ops/normalize.h"
#include "ops/reduce.h"
#include "optim/optimizer.h"
#include "parallel/data_parallel.h"
