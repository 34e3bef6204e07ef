// Attention's graphs, built with NVIDIA's cudnn-frontend. No other file includes that library.
#define CUDNN_FRONTEND_SKIP_JSON_LIB  // it bundles a version of its own

#include <cudnn_frontend.h>

#include <memory>
#include <unordered_map>

#include "ops/cuda/attention_graph.h"

namespace shoal::detail {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Attributes = fe::graph::Tensor_attributes;
using enum AttentionProblem::Role;

std::int64_t uid_of(std::size_t role) { return static_cast<std::int64_t>(role) + 1; }

// The frontend reports some failures by a status and others by an exception. After this, all are exceptions.
void check(fe::error_t status) {
  if (status.is_bad()) throw std::runtime_error("cuDNN says: " + status.get_message());
}

template <class Options>
Options options_of(const AttentionProblem& problem) {
  Options options;
  options.set_attn_scale(problem.scale);
  if (problem.causal)
    options.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0);
  return options;
}

void describe(Graph& graph, const AttentionProblem& problem) {
  graph.set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto lay_out = [&](Attributes& tensor, AttentionProblem::Role role) -> Attributes& {
    const auto& [sizes, strides] = problem.operands.at(role);
    return tensor.set_uid(uid_of(role))
        .set_dim({sizes.begin(), sizes.end()})
        .set_stride({strides.begin(), strides.end()})
        .set_data_type(role == stats ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16);
  };
  const auto input = [&](AttentionProblem::Role role) {
    Attributes tensor;
    return graph.tensor(lay_out(tensor, role));
  };

  const auto q = input(query), k = input(key), v = input(value);
  if (problem.is_backward()) {
    auto options = options_of<fe::graph::SDPA_backward_attributes>(problem);
    options.set_deterministic_algorithm(problem.deterministic);
    const auto [dq, dk, dv] = graph.sdpa_backward(q, k, v, input(output), input(output_grad), input(stats), options);
    lay_out(*dq, query_grad).set_output(true);
    lay_out(*dk, key_grad).set_output(true);
    lay_out(*dv, value_grad).set_output(true);
  } else {
    const bool has_stats = problem.operands.size() > stats;
    const auto [out, sums] =
        graph.sdpa(q, k, v, options_of<fe::graph::SDPA_attributes>(problem).set_generate_stats(has_stats));
    lay_out(*out, output).set_output(true);
    if (has_stats) lay_out(*sums, stats).set_output(true);
  }
}

// All but compiling the kernel. Without a handle, the graph must have been told of a device.
void plan(Graph& graph, cudnnHandle_t handle, const AttentionProblem& problem) {
  describe(graph, problem);
  check(graph.validate());
  check(graph.build_operation_graph(handle));
  check(graph.create_execution_plans({fe::HeurMode_t::A}));
  if (problem.deterministic) graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
  check(graph.check_support());
}

}  // namespace

AttentionGraph build_attention_graph(cudnnHandle_t handle, const AttentionProblem& problem) {
  const auto graph = std::make_shared<Graph>();
  std::int64_t bytes = 0;
  try {
    plan(*graph, handle, problem);
    check(graph->build_plans());
    check(graph->get_workspace_size(bytes));
  } catch (const std::exception& error) {
    return {.refusal = error.what()};
  }
  const auto run = [graph, handle](std::span<void* const> data, void* workspace) {
    std::unordered_map<std::int64_t, void*> addresses;
    for (std::size_t role = 0; role < data.size(); ++role) addresses[uid_of(role)] = data[role];
    fe::error_t status = graph->execute(handle, addresses, workspace);
    return status.is_good() ? std::string() : "cuDNN says: " + status.get_message();
  };
  return {.workspace = static_cast<std::size_t>(bytes), .run = run};
}

std::string attention_refusal(const AttentionProblem& problem, int capability, const std::string& device_json) {
  const auto device = std::make_shared<fe::DeviceProperties>();
  check(device->deserialize({device_json.begin(), device_json.end()}));
  Graph graph;
  graph.set_device_properties(device).set_sm_version(capability);
  try {
    plan(graph, nullptr, problem);
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

}  // namespace shoal::detail
