// Names every public declaration with its signature, so that a change that would break a user's program fails the
// build. Nothing here runs.
#include <shoal.h>

using namespace shoal;
using namespace shoal::parallel;

namespace {

using In = const Tensor&;
using Int = std::int64_t;
using Path = const std::filesystem::path&;
using Tensors = std::vector<Tensor>;
using Devices = std::vector<Device>;
using Sizes = const Shape&;

// Compiles if each name has an overload of this type.
template <class Signature>
constexpr bool are(std::initializer_list<Signature*> /*functions*/) {
  return true;
}
template <class Class, class Signature>
constexpr bool has(std::initializer_list<Signature Class::*> /*members*/) {
  return true;
}
template <class T, class... Args>
constexpr bool made_from = std::is_constructible_v<T, Args...>;
template <class... Layers>
constexpr bool layers = ((std::derived_from<Layers, nn::Module> && std::is_copy_constructible_v<Layers> &&
                          requires(Layers layer, In x) {
                            { layer.forward(x) } -> std::same_as<Tensor>;
                            { layer(x) } -> std::same_as<Tensor>;
                          }) &&
                         ...);

// engine
static_assert(std::derived_from<Error, std::runtime_error> && std::derived_from<OutOfMemory, Error>);
static_assert(std::is_convertible_v<const char*, Device> && std::is_convertible_v<std::string, Device> &&
              !made_from<Device, int>);
static_assert(has<Device, bool() const>({&Device::is_cuda}) && has<Device, int() const>({&Device::index}) &&
              has<Device, std::string() const>({&Device::str}) && std::equality_comparable<Device>);
static_assert(are<Devices(int)>({cpu_devices}) && are<Devices()>({cuda_devices}) && are<Device()>({current_device}));
static_assert(made_from<DeviceGuard, Device> && made_from<NoGrad> && !std::copyable<DeviceGuard> &&
              !std::copyable<NoGrad>);
static_assert(are<void(Device)>({synchronize, reset_peak_memory}) && are<MemoryStats(Device)>({memory_stats}) &&
              are<void(Device, std::size_t)>({set_memory_limit}));
static_assert(are<void(int)>({set_num_threads}) && are<int()>({get_num_threads}));
static_assert(are<void(bool)>({set_tf32, set_deterministic}) && are<bool()>({get_tf32, get_deterministic}));
static_assert(std::is_convertible_v<int, Scalar> && std::is_convertible_v<double, Scalar> &&
              has<Scalar, DType() const>({&Scalar::dtype}) && has<Scalar, float() const>({&Scalar::as<float>}));
static_assert(std::is_convertible_v<std::vector<Int>, Shape> && std::regular<Shape> && Shape::max_size == 8 &&
              has<Shape, std::size_t() const>({&Shape::size}) && has<Shape, Int(Int) const>({&Shape::operator[]}) &&
              has<Shape, const Int*() const>({&Shape::begin, &Shape::end}) && has<Shape, void(Int, Int)>({&Shape::set}) &&
              has<Shape, void(Int)>({&Shape::push_back}));
static_assert(std::semiregular<Tensor> && !std::is_assignable_v<Tensor, Tensor>);
static_assert(has<Tensor, bool() const>({&Tensor::defined, &Tensor::requires_grad}) &&
              has<Tensor, Sizes() const&>({&Tensor::shape}) && has<Tensor, Shape() const&&>({&Tensor::shape}) &&
              has<Tensor, Int(int) const>({&Tensor::size}) && has<Tensor, int() const>({&Tensor::dim}) &&
              has<Tensor, Int() const>({&Tensor::numel}) && has<Tensor, DType() const>({&Tensor::dtype}) &&
              has<Tensor, Device() const>({&Tensor::device}));
static_assert(has<Tensor, double() const>({&Tensor::item<>}) &&
              has<Tensor, std::vector<float>() const>({&Tensor::to_vector<>}) &&
              has<Tensor, void(std::span<int>) const>({&Tensor::copy_to<int>}));
static_assert(has<Tensor, Tensor(Device) const>({&Tensor::to}) && has<Tensor, Tensor(DType) const>({&Tensor::to}) &&
              has<Tensor, Tensor(Sizes) const>({&Tensor::reshape, &Tensor::permute, &Tensor::expand}) &&
              has<Tensor, Tensor(int, int) const>({&Tensor::flatten, &Tensor::transpose}) &&
              has<Tensor, Tensor(int, Int, Int) const>({&Tensor::narrow}) && has<Tensor, Tensor(Int) const>({&Tensor::operator[]}) &&
              has<Tensor, Tensor(int) const>({&Tensor::squeeze, &Tensor::unsqueeze}) &&
              has<Tensor, Tensor() const>({&Tensor::contiguous, &Tensor::clone, &Tensor::detach, &Tensor::grad}));
static_assert(has<Tensor, Tensor&(bool)>({&Tensor::requires_grad_}) &&
              has<Tensor, void(In) const>({&Tensor::set_grad}) &&
              has<Tensor, void(In, BackwardOptions) const>({&Tensor::backward}) &&
              has<Tensor, HookHandle(std::function<Tensor(In)>) const>({&Tensor::register_hook}) &&
              has<HookHandle, void()>({&HookHandle::remove}));
static_assert(has<Tensor, Tensor&(In)>({&Tensor::copy_, &Tensor::operator+=, &Tensor::operator-=, &Tensor::operator*=, &Tensor::operator/=}) &&
              has<Tensor, Tensor&(Scalar)>({&Tensor::fill_, &Tensor::operator+=, &Tensor::operator-=, &Tensor::operator*=, &Tensor::operator/=}));
static_assert(are<std::ostream&(std::ostream&, In)>({operator<<}) && are<std::ostream&(std::ostream&, Sizes)>({operator<<}) &&
              are<std::ostream&(std::ostream&, const Device&)>({operator<<}) && are<std::ostream&(std::ostream&, DType)>({operator<<}));
static_assert(are<void(std::uint64_t)>({manual_seed}) && are<Tensor()>({get_rng_state}) &&
              are<void(In)>({set_rng_state}));
static_assert(
    std::same_as<autograd::Backward, std::function<Tensors(In, const Tensors&, In)>> &&
    are<Tensor(std::string, const Tensors&, std::function<Tensor()>, autograd::Backward)>({autograd::function}) &&
    are<Tensor(std::function<Tensor(In)>, In)>({autograd::checkpoint}) &&
    are<void(std::function<Tensor(const Tensors&)>, const Tensors&)>({autograd::gradcheck}));

// ops
static_assert(are<Tensor(const std::vector<float>&, Sizes, TensorOptions)>({tensor}) &&
              are<Tensor(std::span<const Int>, Sizes, TensorOptions)>({tensor}) &&
              are<Tensor(std::initializer_list<double>, TensorOptions)>({tensor}) &&
              are<Tensor(std::initializer_list<int>, TensorOptions)>({tensor}));
static_assert(are<Tensor(Sizes, TensorOptions)>({zeros, ones, rand, randn}) &&
              are<Tensor(Sizes, Scalar, TensorOptions)>({full}) &&
              are<Tensor(Int, TensorOptions)>({arange, randperm}) &&
              are<Tensor(Int, Int, Sizes, TensorOptions)>({randint}) && are<Tensor(In, Int)>({multinomial}));
template <class A, class B>
constexpr bool operators = are<Tensor(A, B)>({operator+, operator-, operator*, operator/, operator==, operator!=,
                                              (operator<), (operator<=), (operator>), (operator>=)});
static_assert(operators<In, In> && operators<In, Scalar> && operators<Scalar, In>);
static_assert(are<Tensor(In)>({zeros_like, ones_like, randn_like, operator-, operator~, exp, log, sqrt, abs, sin, cos,
                               tanh, sigmoid, relu, tril}));
static_assert(are<Tensor(In, In)>({operator&, operator|, maximum, minimum, matmul, embedding}) &&
              are<Tensor(In, In, In)>({where, linear}));
static_assert(are<Tensor(In, Gelu)>({gelu}) && are<Tensor(In, double)>({leaky_relu, pow}) &&
              are<Tensor(In, Scalar, Scalar)>({clamp}) && are<Tensor(In, In, Scalar)>({masked_fill}) &&
              are<bool(In, In, double, double)>({allclose}));
static_assert(are<Tensor(In, const Dims&, bool)>({sum, mean, amax, amin}) &&
              are<Tensor(In, const Dims&, VarOptions)>({var}) && are<Tensor(In, int, bool)>({argmax}) &&
              are<Tensor(In, int)>({softmax, log_softmax, flip}) && std::is_convertible_v<int, Dims>);
static_assert(are<Tensor(const Tensors&, int)>({cat, stack}) && are<Tensors(In, Int, int)>({split}) &&
              are<Tensor(In, Sizes, double)>({pad}) && are<Tensor(In, int, In)>({index_select}) &&
              are<Tensor(In, In, int)>({take_along_dim}));
static_assert(are<Tensor(In, In, In, Conv2dOptions)>({conv2d}) &&
              are<Tensor(In, Size2d, Pool2dOptions)>({max_pool2d, avg_pool2d}));
static_assert(are<Tensor(In, In, In, In, In, BatchNormOptions)>({batch_norm}) &&
              are<Tensor(In, In, In, double)>({layer_norm}) && are<Tensor(In, double, bool)>({dropout}));
static_assert(has<Loss, Tensor(In, In, LossOptions) const>({&Loss::operator()}) &&
              has<CrossEntropy, Tensor(In, In, CrossEntropyOptions) const>({&CrossEntropy::operator()}) &&
              has<Criterion, Tensor(In, In) const>({&Criterion::operator()}) &&
              made_from<Criterion, Tensor (*)(In, In), Tensor (*)(In)>);

// nn, optim, data
using nn::Module, nn::Sequential, optim::Optimizer, data::DataLoader;
static_assert(std::same_as<StateDict, std::map<std::string, Tensor>> && are<void(const StateDict&, Path)>({save}) &&
              are<StateDict(Path)>({load}) &&
              are<StateDict(const std::string&, const StateDict&)>({add_prefix, under_prefix}));
static_assert(std::is_convertible_v<Tensor, nn::Parameter> && std::semiregular<nn::Parameter> &&
              !std::is_assignable_v<nn::Parameter&, Tensor>);
static_assert(has<Module, void(nn::Visitor&)>({&Module::visit}) && has<Module, Tensors() const>({&Module::parameters}) &&
              has<Module, std::vector<std::pair<std::string, Tensor>>() const>({&Module::named_parameters}) &&
              has<Module, std::vector<Module*>()>({&Module::modules}) && has<Module, StateDict() const>({&Module::state_dict}) &&
              has<Module, nn::LoadResult(const StateDict&, nn::LoadOptions)>({&Module::load_state_dict}) && has<Module, void(Device)>({&Module::to}) &&
              has<Module, void(DType)>({&Module::to}) && has<Module, void(bool)>({&Module::train}) &&
              has<Module, void()>({&Module::eval, &Module::zero_grad}) && has<Module, bool() const>({&Module::training}) &&
              are<std::ostream&(std::ostream&, const Module&)>({nn::operator<<}) && are<Sequential(const Sequential&)>({nn::clone}));
static_assert(
    layers<nn::Linear, nn::Conv2d, nn::BatchNorm1d, nn::BatchNorm2d, nn::LayerNorm, nn::Embedding, nn::Dropout,
           nn::MaxPool2d, nn::AvgPool2d, nn::ReLU, nn::GELU, nn::Tanh, nn::Sigmoid, nn::Flatten, Sequential>);
static_assert(has<Sequential, std::size_t() const>({&Sequential::size}) && has<Sequential, Module&(std::size_t)>({&Sequential::operator[]}) &&
              has<Sequential, Sequential(std::size_t, std::size_t) const>({&Sequential::slice}) && has<Sequential, void(nn::ReLU)>({&Sequential::push_back}));
static_assert(are<void(Tensor, double)>({nn::init::constant_, nn::init::xavier_uniform_}) &&
              are<void(Tensor, double, double)>({nn::init::uniform_, nn::init::normal_}) &&
              are<void(Tensor)>({nn::init::kaiming_normal_}));
static_assert(has<Optimizer, void()>({&Optimizer::step, &Optimizer::zero_grad}) &&
              has<Optimizer, double() const>({&Optimizer::lr}) && has<Optimizer, void(double)>({&Optimizer::set_lr}) &&
              has<Optimizer, StateDict() const>({&Optimizer::state_dict}) &&
              has<Optimizer, void(const StateDict&)>({&Optimizer::load_state_dict}) &&
              are<double(const Tensors&, double)>({optim::clip_grad_norm_}) &&
              are<double(double, Int, Int, Int)>({optim::cosine_lr}));
template <class Plain, class Options>
constexpr bool optimizer =
    std::derived_from<Plain, Optimizer>&& made_from<Plain, Tensors>&& made_from<Plain, Tensors, Options>&&
        made_from<ShardedOptimizer, Tensors, ProcessGroup, Options>&& std::derived_from<ShardedOptimizer, Optimizer>;
static_assert(optimizer<optim::SGD, optim::SGDOptions> && optimizer<optim::Adam, optim::AdamOptions> &&
              optimizer<optim::AdamW, optim::AdamWOptions>);
static_assert(are<Tensor(Path)>({data::read_idx, data::read_npy}) && are<void(In, Path)>({data::write_npy}) &&
              are<data::Table(Path, const data::CsvOptions&)>({data::read_csv}) &&
              has<DataLoader, Int() const>({&DataLoader::size}) &&
              has<DataLoader, void(Int, Int)>({&DataLoader::set_epoch}));

// parallel
using Dp = DataParallel<Sequential>;
using Ddp = DistributedDataParallel<Sequential>;
static_assert(are<Tensors(In, const Devices&, int)>({scatter}) &&
              are<std::vector<Sequential>(const Sequential&, const Devices&)>({replicate}) &&
              are<Tensors(const Devices&, std::function<Tensor(std::size_t)>)>({parallel_apply}) &&
              are<Tensors(std::vector<Sequential>&, const Tensors&)>({parallel_apply}) &&
              are<Tensor(const Tensors&, Device, int)>({gather}) &&
              are<Tensor(Sequential&, In, const Devices&, std::optional<Device>)>({data_parallel}) &&
              are<Whole(In)>({whole}) && std::is_convertible_v<Whole, In>);
static_assert(has<Dp, Tensor(In)>({&Dp::forward, &Dp::operator()}) &&
              has<Dp, Tensor(const Criterion&, In, In)>({&Dp::loss}) &&
              has<Ddp, Tensor(In)>({&Ddp::forward, &Ddp::operator()}) &&
              has<Ddp, Tensor(const Criterion&, In, In)>({&Ddp::loss}) && has<Ddp, Ddp::NoSync()>({&Ddp::no_sync}) &&
              has<Ddp, void()>({&Ddp::check_sync}) && !std::copyable<Ddp::NoSync>);
using Group = ProcessGroup;
static_assert(has<Group, int() const>({&Group::rank, &Group::size}) && has<Group, Device() const>({&Group::device}) &&
              has<Group, void(Tensor, ReduceOp) const>({&Group::all_reduce}) &&
              has<Group, Work(Tensor, ReduceOp) const>({&Group::all_reduce_async}) &&
              has<Group, void(Tensor, int) const>({&Group::broadcast}) &&
              has<Group, Tensor(In) const>({&Group::all_gather, &Group::reduce_scatter}) &&
              has<Group, void(In, int) const>({&Group::send}) && has<Group, Tensor(int) const>({&Group::recv}) &&
              has<Group, Tensor(In, int, int) const>({&Group::send_recv}) &&
              has<Group, void() const>({&Group::barrier}) && has<Work, void()>({&Work::wait}) &&
              are<Group(GroupOptions)>({init_process_group}) &&
              are<void(const Devices&, std::function<void(Group&)>, GroupOptions)>({spawn}));
static_assert(has<Pipeline, Tensor(In)>({&Pipeline::forward}) &&
              has<Pipeline, Tensor(const Criterion&, In, In)>({&Pipeline::forward_backward}));
static_assert(made_from<Trace> && has<Trace, void()>({&Trace::stop}) &&
              has<Trace, std::size_t(Device, Device) const>({&Trace::bytes_moved}) &&
              has<Trace, std::string() const>({&Trace::summary}) && has<Trace, void(Path) const>({&Trace::save}) &&
              are<void(Path, int)>({trace_first_steps}) && made_from<SlowLink, std::chrono::microseconds, double>);

// Fields in their order, enumerators, constructors, and the arguments that may be left out.
[[maybe_unused]] void spelled_out(Tensor x, const Group& group, Path path) {
  const auto use = [](const auto&...) {};
  use(DType::float32, DType::float64, DType::int64, DType::uint8, DType::boolean, Gelu::exact, Gelu::tanh,
      Reduction::none, ReduceOp::sum, ReduceOp::mean, ReduceOp::max, ReduceOp::min, Schedule::one_f_one_b);
  use(MemoryStats{.allocated = 0, .peak = 0, .reserved = 0}, BackwardOptions{.retain_graph = true},
      TensorOptions{.dtype = DType::int64, .device = "cpu", .requires_grad = false},
      VarOptions{.correction = 0, .keepdim = true},
      Conv2dOptions{.stride = 1, .padding = {1, 2}, .dilation = 1, .groups = 1, .bias = true},
      Pool2dOptions{.stride = 1, .padding = 0}, Size2d(1).height, Size2d(1).width,
      LossOptions{.reduction = Reduction::sum}, CrossEntropyOptions{.reduction = Reduction::mean, .ignore_index = 0},
      BatchNormOptions{.training = true, .momentum = 0, .eps = 1}, nn::LoadOptions{.strict = true},
      nn::LoadResult{.missing = {}, .unexpected = {}},
      optim::SGDOptions{.lr = 1, .momentum = 0, .weight_decay = 0, .nesterov = false},
      optim::AdamOptions{.lr = 1, .beta1 = 0, .beta2 = 0, .eps = 1, .weight_decay = 0},
      optim::AdamWOptions{.lr = 1, .beta1 = 0, .beta2 = 0, .eps = 1, .weight_decay = 0},
      data::Table{.columns = {}, .values = x},
      data::CsvOptions{.columns = {}, .separator = ',', .decimal = '.', .header = true},
      data::Batch{.input = x, .target = x}, Whole{.tensor = x},
      GroupOptions{.device = "cpu", .timeout = std::chrono::seconds(1)});

  use(x.flatten(), x.requires_grad_(), tensor({1.0}), tensor({1}), zeros({1}), ones({1}), full({1}, 1), arange(1),
      rand({1}), randn({1}), randint(0, 1, {1}), randperm(1), gelu(x), leaky_relu(x), allclose(x, x), sum(x),
      sum(x, {0, 1}), mean(x), var(x), amax(x), amin(x), argmax(x, 0), cat({x}), stack({x}), split(x, 1),
      pad(x, {1, 1}), linear(x, x), conv2d(x, x), max_pool2d(x, 2), avg_pool2d(x, 2), batch_norm(x, x, x),
      layer_norm(x), dropout(x), mse_loss(x, x), smooth_l1_loss(x, x), binary_cross_entropy_with_logits(x, x),
      cross_entropy(x, x), optim::cosine_lr(1, 0, 1), data::read_csv(path));
  x.backward();
  nn::init::normal_(x);
  nn::init::xavier_uniform_(x);

  const nn::BatchNorm1d line(1, {.eps = 1, .momentum = 0});
  const nn::BatchNorm2d image(1);
  use(nn::Linear(1, 1, {.bias = true}).weight, nn::Linear(1, 1).bias, nn::Conv2d(1, 1, 1, {}).weight,
      nn::Conv2d(1, 1, 1).bias, line.weight, line.bias, line.running_mean, line.running_var, line.num_batches_tracked,
      image.weight, image.bias, image.running_mean, image.running_var, image.num_batches_tracked,
      nn::LayerNorm(1, {}).weight, nn::LayerNorm(1).bias, nn::Embedding(1, 1).weight, nn::Dropout(), nn::Dropout(0.1),
      nn::MaxPool2d(1), nn::MaxPool2d(1, {}), nn::AvgPool2d(1), nn::AvgPool2d(1, {}), nn::GELU(Gelu::tanh));
  Sequential model(nn::ReLU{}, nn::GELU{}, nn::Tanh{}, nn::Sigmoid{}, nn::Flatten{});
  model.train();
  model.load_state_dict({});
  struct Own : Optimizer {
    Own() : Optimizer({}, 1) {}
    void step() override { parameters(); }
  };

  DataLoader loader(x, x, {.batch_size = 1, .shuffle = true, .seed = 0, .drop_last = true, .rank = 0, .world_size = 1});
  loader.set_epoch(1);
  for (DataLoader::Iterator at = loader.begin(); at != loader.end(); ++at) use(*at, DataLoader(x, x));

  use(scatter(x, {"cpu"}), gather({x}, "cpu"), data_parallel(model, x, {}), DataParallel(model, {"cpu"}),
      Dp(model, {}, {.output_device = "cpu", .dim = 0, .sync_batch_norm = true}),
      DistributedDataParallel(model, init_process_group()),
      Ddp(model, group, {.bucket_bytes = 1, .sync_batch_norm = true, .reduction = Reduction::sum}),
      group.all_reduce_async(x), Pipeline(model, {}),
      Pipeline(model, {}, {.micro_batches = 1, .schedule = Schedule::gpipe, .balance = {}, .checkpoint = true}));
  group.all_reduce(x);
  group.broadcast(x);
  spawn({}, [](Group&) {});
  trace_first_steps(path);
}

[[maybe_unused]] void since_0_2(const Tensor& x, const Group& group, Sequential& model, Pipeline& pipeline) {
  const auto use = [](const auto&...) {};
  const auto of_two_targets = [](In output, In, In) { return output; };
  const std::tuple two(x, x);
  set_strict(true);
  allow("same_data");
  Dp dp(model, {});
  Ddp ddp(model, group.split(0, 0), {.dim = 1});
  ddp.add_parameters({x});
  use(dp.loss(of_two_targets, two, two), dp.forward_backward(mse_loss, x, x, 2), ddp.loss(of_two_targets, two, two),
      ddp.forward_backward(mse_loss, x, x, 2), pipeline.forward(x, x),
      pipeline.forward_backward(of_two_targets, two, two), model.forward(x, x), group.all_sum(x),
      optim::clip_grad_norm_on_device_({x}, 1), Interruption(group).requested());
}

}  // namespace
