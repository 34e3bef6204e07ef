// Trains a convolutional network on Fashion-MNIST across several devices, with DataParallel or, as several ranks, with
// DistributedDataParallel.
#include "examples/models/cnn.h"

#include <filesystem>

#include "examples/example.h"
#include "examples/progress.h"

using namespace shoal;

namespace {

struct Settings {
  std::filesystem::path data = "/usr/share/datasets/fashion-mnist", save, resume;
  std::int64_t epochs = 1, batch_size = 128;
  std::uint64_t seed = 0;
  std::string strategy;
};

Tensor read_part(const std::filesystem::path& folder, const std::string& name) {
  for (const char* ending : {"", ".gz"}) {
    if (exists(folder / (name + ending))) return data::read_idx(folder / (name + ending));
  }
  throw Error(
      fmt::format("{} has no {} or {}.gz. Run scripts/quickstart to get the data, or give --data a folder with "
                  "the four files of Fashion-MNIST or MNIST.",
                  folder.string(), name, name));
}

// Images stay bytes until they are used.
data::Batch read_set(const std::filesystem::path& folder, const std::string& set) {
  const DeviceGuard host("cpu");
  const Tensor images = read_part(folder, set + "-images-idx3-ubyte"),
               labels = read_part(folder, set + "-labels-idx1-ubyte");
  if (labels.dim() != 1 || labels.numel() == 0 || images.shape() != Shape{labels.size(0), 28, 28}) {
    throw Error(
        fmt::format("the {} files in {} must hold 28 x 28 images and one label for each.", set, folder.string()));
  }
  return {images.unsqueeze(1), labels.to(DType::int64)};
}

Tensor pixels(const Tensor& bytes) { return (bytes.to(current_device()) / 255 - 0.286) / 0.353; }

// `parallel` is either wrapper of `model`. Under DataParallel there is one rank.
template <class Parallel>
void train(const Settings& settings, models::Cnn& model, Parallel& parallel, int rank, int ranks) {
  const auto [images, labels] = read_set(settings.data, "train");
  const data::Batch test = read_set(settings.data, "t10k");
  data::DataLoader loader(
      images, labels,
      {.batch_size = settings.batch_size, .shuffle = true, .seed = settings.seed, .rank = rank, .world_size = ranks});
  optim::Adam optimizer(model.parameters());

  std::int64_t first_epoch = 0;
  if (!settings.resume.empty()) {
    const StateDict state = load(settings.resume);
    if (!state.contains("epochs")) throw Error(settings.resume.string() + " was not written by this program's --save.");
    model.load_state_dict(under_prefix("model.", state));
    optimizer.load_state_dict(under_prefix("optimizer.", state));
    first_epoch = state.at("epochs").item<std::int64_t>();
    loader.set_epoch(first_epoch);
    if (rank == 0) fmt::print("resuming after epoch {} of {}\n", first_epoch, settings.epochs);
  }

  for (std::int64_t epoch = first_epoch; epoch < settings.epochs; ++epoch) {
    example::Progress progress(fmt::format("epoch {}/{}", epoch + 1, settings.epochs), loader.size());
    optimizer.set_lr(epoch < 7 ? 1e-3 : 2e-4);
    for (const auto [input, target] : loader) {
      optimizer.zero_grad();
      const Tensor loss = parallel.loss(cross_entropy, pixels(input), target);
      loss.backward();
      optimizer.step();
      if (rank == 0) progress.step(loss, input.size(0) * ranks);
    }
    if (rank != 0 || settings.save.empty()) continue;
    StateDict state{{"epochs", tensor({epoch + 1})}};
    state.merge(add_prefix("model.", model.state_dict()));
    state.merge(add_prefix("optimizer.", optimizer.state_dict()));
    save(state, settings.save);
  }

  if (rank != 0) return;
  const NoGrad no_grad;
  model.eval();
  double correct = 0;
  for (const auto [input, target] : data::DataLoader(test.input, test.target, {.batch_size = settings.batch_size})) {
    correct += sum(argmax(parallel(pixels(input)), 1).to("cpu") == target).item();
  }
  fmt::print("test accuracy {:.4f}\n", correct / static_cast<double>(test.target.numel()));
}

void print_peak(Device device) {
  fmt::print("{} peaked at {:.1f} MiB\n", device.str(), static_cast<double>(memory_stats(device).peak) / (1 << 20));
}

void train_rank(const Settings& settings, const parallel::ProcessGroup& group) {
  manual_seed(settings.seed);
  models::Cnn model;
  parallel::DistributedDataParallel ddp(model, group);
  if (group.rank() == 0) fmt::print("DistributedDataParallel on {} ranks\n", group.size());
  train(settings, model, ddp, group.rank(), group.size());
  print_peak(group.device());
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("Trains a convolutional network on Fashion-MNIST across several devices");
  Settings settings;
  const example::Devices chosen(app);
  app.add_option("--data", settings.data, "The folder with the four IDX files, gzipped or not")->capture_default_str();
  app.add_option("--epochs", settings.epochs,
                 "Passes over the data; from the eighth on, at a fifth of the learning rate")
      ->check(CLI::Range(0, 1'000'000));
  app.add_option("--batch-size", settings.batch_size, "Images per step, over all devices")
      ->check(CLI::Range(1, 1 << 30));
  app.add_option("--seed", settings.seed, "For the first weights and the order of the data");
  app.add_option("--strategy", settings.strategy, "dp, or ddp, which is the default under a launcher")
      ->check(CLI::IsMember({"dp", "ddp"}));
  app.add_option("--save", settings.save, "Write a checkpoint here after each epoch");
  app.add_option("--resume", settings.resume, "Go on from this checkpoint, up to --epochs in all");

  return example::run(app, argc, argv, [&] {
    const std::vector<Device> devices = chosen.get(2);
    const parallel::ProcessGroup group = parallel::init_process_group();
    if (group.size() > 1) {
      if (settings.strategy == "dp" || app.count("--devices") != 0) {
        throw Error(
            "under a launcher each process is one rank with its own device. Leave out --devices and --strategy dp.");
      }
      return train_rank(settings, group);
    }
    if (settings.strategy == "ddp") return parallel::spawn(devices, [&](auto& own) { train_rank(settings, own); });

    const DeviceGuard guard(devices[0]);
    manual_seed(settings.seed);
    models::Cnn model;
    parallel::DataParallel dp(model, devices);
    fmt::print("DataParallel on {}\n", example::names_of(devices));
    train(settings, model, dp, 0, 1);
    for (const Device device : devices) print_peak(device);
  });
}
