// What layers add to their ops: initial values, names and modes. PyTorch's results for them are in tests/golden.
#include <map>

#include "tests/check.h"

using namespace shoal;

namespace {

std::string names_of(const nn::Module& module) {
  std::string names;
  for (const auto& named : module.named_parameters()) names += named.first + " ";
  return names;
}

struct Heads : nn::Module {
  std::map<std::string, nn::Linear> heads{{"shape", {3, 1, {.bias = false}}}, {"color", {3, 1, {.bias = false}}}};
  std::map<int, std::vector<nn::Parameter>> scales{{7, {nn::Parameter(ones({1}))}}};
  SHOAL_MODULE(heads, scales)
  Tensor forward(const Tensor& x) { return heads.at("shape")(x) * heads.at("color")(x) * scales.at(7)[0]; }
};

// The gradients from three uneven shards must be those of one device.
template <class Model>
void check_like_one_device(Model model, const Tensor& x) {
  Model alone = nn::clone(model);
  const auto criterion = [](const Tensor& y, const Tensor& /*target*/) { return mean(sin(y)); };
  parallel::DataParallel(model, test::devices(3)).loss(criterion, x, x).backward();
  criterion(alone.forward(x), x).backward();
  for (std::size_t i = 0; i < model.parameters().size(); ++i)
    CHECK_CLOSE(model.parameters()[i].grad(), alone.parameters()[i].grad());
}

}  // namespace

TEST_CASE("a convolution's weights start within one over the root of the size of weight[0]") {
  manual_seed(0);
  const auto check = [](const auto& layer, const Shape& shape, double bound) {
    CHECK(layer.weight.shape() == shape);
    CHECK(layer.bias.shape() == Shape{50});
    CHECK(amax(abs(layer.weight)).item() / bound == doctest::Approx(0.99).epsilon(0.006));
    CHECK(amax(abs(layer.bias)).item() <= bound);
  };
  check(nn::Conv1d(8, 50, 4, {.groups = 2}), {50, 4, 4}, 1 / 4.0);
  check(nn::ConvTranspose2d(8, 50, {1, 4}, {.groups = 2}), {8, 25, 1, 4}, 1 / 10.0);
  CHECK(names_of(nn::ConvTranspose2d(1, 1, 1, {.bias = false})) == "weight ");
}

TEST_CASE("layers refuse sizes that cannot work") {
  CHECK_ERROR(nn::Conv1d(3, 4, 1, {.groups = 2}), "Conv1d", "3 input", "2 groups");
  CHECK_ERROR(nn::GroupNorm(32, 8), "8 channels", "32 equal groups", "first");
  CHECK_ERROR(nn::Embedding(3, 2, {.padding_idx = 3}), "padding_idx is 3", "3 rows");
  CHECK_ERROR(nn::Dropout2d(1.5), "Dropout2d", "1.5");
  CHECK_ERROR(nn::ReflectionPad2d({1, 2}), "[1, 2]", "four");
}

TEST_CASE("an embedding's padding row starts as zeros and gets no gradient") {
  nn::Embedding table(3, 2, {.padding_idx = -1});
  CHECK_CLOSE(table.weight[2], zeros({2}));
  sum(table(tensor({2, 0, 2, 0}))).backward();
  CHECK(table.weight.grad().to_vector() == std::vector<float>{2, 2, 0, 0, 0, 0});
}

TEST_CASE("RMSNorm's eps follows the dtype, unless it is given") {
  nn::RMSNorm layer(1);
  CHECK(layer(full({1}, 0x1p-12)).item() == doctest::Approx(1 / std::sqrt(3)));  // the square is half of eps
  CHECK(nn::RMSNorm(1, {.eps = 3})(ones({1})).item() == doctest::Approx(0.5));
  layer.to(DType::float64);
  CHECK(layer(full({1}, 0x1p-26).to(DType::float64)).item() == doctest::Approx(1 / std::sqrt(2)));
}

TEST_CASE("Dropout2d drops whole channels, and only in training") {
  manual_seed(0);
  nn::Dropout2d layer(0.75);
  const Tensor x = ones({20, 50, 2, 2}), y = layer(x);
  CHECK_CLOSE(amax(y, {2, 3}), amin(y, {2, 3}));
  CHECK(amax(y).item() == 4);
  CHECK(mean(y).item() == doctest::Approx(1).epsilon(0.1));
  layer.eval();
  CHECK_CLOSE(layer(x), x);
}

TEST_CASE("a Sequential takes lambdas, which keep their place in the names and get further inputs") {
  nn::Sequential model([](const Tensor& x) { return x * 3; }, nn::RMSNorm(1, {.eps = 16}), relu);
  model.push_back([](const Tensor& x, const Tensor& shift) { return x + shift; });
  CHECK(names_of(model) == "1.weight ");
  CHECK(nn::clone(model).forward(ones({1}), ones({1})).item() == doctest::Approx(1.6));
  CHECK_ERROR(model(ones({1})), "Lambda", "no forward that takes 1");
}

TEST_CASE("a layer that a lambda has captured is warned of") {
  const nn::Sequential model([layer = nn::Linear(1, 1)](const Tensor& x) mutable { return layer(x); });
  CHECK_ERROR(model.parameters(), "Lambda holds a Linear", "write a module", "unlisted_layer");
  const nn::Sequential noisy([layer = nn::Dropout2d()](const Tensor& x) mutable { return layer(x); });
  CHECK_ERROR(noisy.parameters(), "Dropout2d", "unlisted_layer");
}

TEST_CASE("a map's members are named by their keys") {
  Heads model;
  CHECK(names_of(model) == "heads.color.weight heads.shape.weight scales.7.0 ");
  check_like_one_device(model, randn({5, 3}));
  model.heads.try_emplace("a.b", 1, 1);
  CHECK_ERROR(model.state_dict(), "heads", "\"a.b\"", "dot");
}

TEST_CASE("layers on uneven shards give one device's gradients") {
  manual_seed(1);
  check_like_one_device(
      nn::Sequential(
          nn::ReflectionPad2d(1), nn::ConvTranspose2d(2, 4, 2, {.stride = 2}), nn::GroupNorm(2, 4), nn::SiLU(),
          nn::Upsample({.scale_factor = 1.5, .mode = Interpolation::bilinear}), nn::AdaptiveAvgPool2d(4),
          nn::Dropout2d(0), [](const Tensor& x) { return x.flatten(2); }, nn::Conv1d(4, 3, 3), nn::MaxPool1d(2),
          nn::LeakyReLU(), nn::AvgPool1d(2), nn::RMSNorm(3), nn::Identity(), nn::Softmax(1)),
      randn({7, 2, 3, 3}));
}
