// Attention on cuDNN's fused kernels. The first call with a shape builds its graph, or learns that cuDNN refuses it.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "engine/gpu_modes.h"
#include "engine/runtime/warn.h"
#include "engine/tensor_impl.h"
#include "ops/cuda/attention_graph.h"
#include "ops/cuda/cudnn_handle.h"
#include "ops/cuda/libraries.h"

namespace shoal::detail {
namespace {

bool fusing_allowed() {
  const char* setting = std::getenv("SHOAL_FUSED_ATTENTION");
  return setting == nullptr || std::string_view(setting) != "0";
}

// The program is right all the same, so this is never an Error.
void say_unfused(const Tensor& query, const std::string& refusal) {
  static std::atomic<bool> said;
  if (is_allowed(Warning::slow_bfloat16) || said.exchange(true)) return;
  const std::string text = fmt::format("attention for the query {} on {} runs on slower kernels. {}", query.shape(),
                                       query.device(), refusal);
  std::fprintf(stderr, "shoal: note: %s shoal::allow(\"slow_bfloat16\") silences this.\n", text.c_str());
}

// The stride of a dimension of size 1 means nothing, so cuDNN is told one that it will accept.
AttentionProblem::Operand operand_of(const Tensor& x) {
  AttentionProblem::Operand operand{};
  const Shape fallback = row_major(x.shape());
  for (int dim = 0; dim < 4; ++dim) {
    operand.sizes.at(dim) = x.size(dim);
    operand.strides.at(dim) = x.size(dim) == 1 ? fallback[dim] : strides(x)[dim];
  }
  return operand;
}

struct Graphs {
  std::mutex mutex;
  CudnnHandle handle;
  std::map<AttentionProblem, AttentionGraph> built;

  explicit Graphs(Device device) : handle(make_cudnn_handle(device)) {}

  const AttentionGraph& graph(const AttentionProblem& problem) {
    if (const auto found = built.find(problem); found != built.end()) return found->second;
    if (built.size() >= 1000) built.clear();  // shapes that never repeat
    return built.emplace(problem, build_attention_graph(handle.get(), problem)).first->second;
  }
};

}  // namespace

bool cudnn_attention(const AttentionPass& pass, std::initializer_list<Tensor> gradients) {
  if (!fusing_allowed()) return false;
  std::vector<Tensor> tensors{pass.query, pass.key, pass.value, pass.out};
  if (pass.stats.defined()) tensors.push_back(pass.stats);
  tensors.insert(tensors.end(), gradients);
  AttentionProblem problem{{}, pass.scale, pass.causal, gradients.size() > 0 && get_deterministic()};
  std::vector<void*> addresses;
  for (const Tensor& tensor : tensors) {
    problem.operands.push_back(operand_of(tensor));
    addresses.push_back(data(tensor));
  }

  const Device device = pass.query.device();
  use_gpu(device);
  auto& graphs = state_of<Graphs>(device);
  const std::lock_guard lock(graphs.mutex);
  const AttentionGraph& graph = graphs.graph(problem);
  if (!graph.run) {
    say_unfused(pass.query, graph.refusal);
    return false;
  }
  const Tensor workspace = empty({static_cast<std::int64_t>(graph.workspace)}, DType::uint8, device);
  const std::string failure = graph.run(addresses, data(workspace));
  require(failure.empty(), "scaled_dot_product_attention failed on {}. {} SHOAL_FUSED_ATTENTION=0 does without cuDNN.",
          device, failure);
  return true;
}

}  // namespace shoal::detail
