// The smallest case of DistributedDataParallel, and the proof that it works: the ranks' gradients differ before the
// all-reduce, agree after it, and equal those of one device given the whole batch.
//
//   shoal-run -n 3 ./distributed    three processes; so too under torchrun --no-python, mpirun and srun
//   ./distributed 3                 three threads
#include <shoal.h>

#include <iostream>
#include <sstream>

using namespace shoal;

namespace {

constexpr std::int64_t batch = 20;

void rank_main(parallel::ProcessGroup& group) {
  manual_seed(0);  // every rank makes the same batch, and takes its own rows of it
  const Tensor inputs = randn({batch, 10}), targets = randn({batch, 10});
  const std::int64_t first = batch * group.rank() / group.size();
  const std::int64_t rows = batch * (group.rank() + 1) / group.size() - first;
  const Tensor input = inputs.narrow(0, first, rows), target = targets.narrow(0, first, rows);

  manual_seed(group.rank());  // the models start unlike, and wrapping gives all of them rank 0's weights
  nn::Linear model(10, 10);
  parallel::DistributedDataParallel ddp(model, group);
  optim::SGD optimizer(model.parameters(), {.lr = 0.001});

  // Two plain copies to compare with: one sees only this rank's rows, and one sees them all.
  nn::Linear alone = nn::clone(model), one_device = nn::clone(model);
  mse_loss(alone(input), target).backward();
  mse_loss(one_device(inputs), targets).backward();

  mse_loss(ddp(input), target).backward();  // the all-reduce happens in here
  optimizer.step();

  const auto corner = [](const nn::Linear& layer) { return layer.weight.grad()[0][0].item(); };
  std::ostringstream line;  // written in one piece, since threads share the stream
  line << "rank " << group.rank() << " of " << group.size() << " on " << group.device() << " has rows [" << first
       << ", " << first + rows << "): gradient " << corner(alone) << " before the all-reduce, " << corner(model)
       << " after, " << corner(one_device) << " on one device\n";
  std::cout << line.str();

  const Tensor before = group.all_gather(alone.weight.grad().unsqueeze(0));
  const Tensor after = group.all_gather(model.weight.grad().unsqueeze(0));
  for (int other = 1; other < group.size(); ++other) {
    if (allclose(before[other], before[0])) throw Error("two ranks had the same gradient before the all-reduce");
    if (!allclose(after[other], after[0], 0, 0)) throw Error("the ranks' gradients differ after the all-reduce");
  }
  if (!allclose(after[0], one_device.weight.grad(), 1e-4, 1e-6)) throw Error("the gradient is not that of one device");
  ddp.check_sync();
  if (group.rank() != 0) return;
  std::cout << (group.size() == 1
                    ? "One rank has nothing to all-reduce. Try: shoal-run -n 3 ./distributed\n"
                    : "The gradients differed before the all-reduce, agree after it, and equal one device's.\n");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 2 && std::string(argv[argc - 2]) == "--trace") {
    parallel::trace_first_steps(argv[argc - 1]);
    argc -= 2;
  }
  if (argc > 1) {
    int threads = 0;
    if (!(std::istringstream(argv[1]) >> threads) || threads < 1 || threads > batch)
      throw Error("usage: distributed [THREADS, 1 to 20] [--trace FILE]");
    parallel::spawn(cpu_devices(threads), rank_main);
  } else {
    parallel::ProcessGroup group = parallel::init_process_group();
    rank_main(group);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
