// Lesson 2: DataParallel's forward pass is four calls.
#include "lesson.h"

using namespace shoal;

namespace {

Tensor four_steps(const nn::Sequential& model, const Tensor& batch, const std::vector<Device>& devices) {
  const std::vector<Tensor> shards = parallel::scatter(batch, devices);
  std::vector<nn::Sequential> replicas = parallel::replicate(model, devices);
  const std::vector<Tensor> outputs = parallel::parallel_apply(replicas, shards);
  return parallel::gather(outputs, devices[0]);
}

void program() {
  nn::Sequential model = lesson::network(2, 384);
  const Tensor batch = randn({512, 384});
  const std::vector<Device> devices = cpu_devices(2);
  const parallel::SlowLink pcie(std::chrono::microseconds(10), 4e9);
  four_steps(model, batch, devices);  // the first call starts threads and prepares kernels

  parallel::Trace trace;
  const Tensor output = four_steps(model, batch, devices);
  lesson::finish(trace);

  fmt::print("{} bytes went to cpu:1, and {} came back\n", trace.bytes_moved("cpu:0", "cpu:1"),
             trace.bytes_moved("cpu:1", "cpu:0"));
  lesson::check(allclose(output, model(batch), 1e-4, 1e-4), "two devices give the output of one");
}

// The answer to the exercise.
std::vector<Tensor> own_scatter(const Tensor& batch, const std::vector<Device>& devices) {
  std::vector<Tensor> shards;
  std::int64_t first = 0;
  for (std::int64_t left = std::ssize(devices); left > 0; --left) {
    const std::int64_t rows = (batch.size(0) - first + left - 1) / left;
    shards.push_back(batch.narrow(0, first, rows).to(devices[shards.size()]));
    first += rows;
  }
  return shards;
}

void check_answer() {
  const Tensor batch = randn({10, 3});
  const std::vector<Tensor> shards = own_scatter(batch, cpu_devices(4));
  std::string dealt;
  for (const Tensor& shard : shards) dealt += fmt::format("{} on {}; ", shard.size(0), shard.device().str());
  lesson::check(dealt == "3 on cpu:0; 3 on cpu:1; 2 on cpu:2; 2 on cpu:3; ", "10 rows are dealt as 3, 3, 2 and 2");
  lesson::check(allclose(parallel::gather(shards, "cpu:0"), batch), "gather undoes it");
}

}  // namespace

int main(int argc, char** argv) { return lesson::run(argc, argv, program, check_answer); }
