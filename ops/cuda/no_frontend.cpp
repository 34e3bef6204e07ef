// Takes the place of cudnn_frontend.cpp in a build without that library.
#include "ops/cuda/attention_graph.h"

namespace shoal::detail {

AttentionGraph build_attention_graph(cudnnHandle_t /*handle*/, const AttentionProblem& /*problem*/) {
  return {.refusal = "shoal was built without cudnn-frontend; docs/gpu.md says how to add it."};
}

}  // namespace shoal::detail
