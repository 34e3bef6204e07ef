// Each of the CPU's tuned kernels, called directly, against the portable one in float64. So each is tested on every
// processor that can run it, whichever the dispatcher would choose there.
#include "ops/cpu/tuned.h"

#include <random>

#include "engine/runtime/task_context.h"
#include "ops/images.h"
#include "tests/check.h"

using namespace shoal;
using detail::Window;
namespace cpu = detail::cpu;

namespace {

// With each width of vector that the processor has, on one thread and on three.
void every_way(const std::function<void()>& body) {
  const DeviceGuard guard("cpu");
  const int threads = get_num_threads();
  for (int way = 0; way < (cpu::avx512_tiles ? 4 : 2); ++way) {
    const detail::Scoped width(cpu::avx512_tiles, way >= 2);
    INFO("AVX-512: ", way >= 2, ", threads: ", way % 2 * 2 + 1);
    set_num_threads(way % 2 * 2 + 1);
    body();
  }
  set_num_threads(threads);
}

Tensor exact(const Tensor& x) { return x.to(DType::float64); }
// So that an element that a kernel skips shows.
Tensor unwritten(const Tensor& like, DType dtype) { return like.detach().to(dtype).clone().fill_(NAN); }
// bfloat16 keeps 8 bits, so one rounding is at most 2^-8.
double tolerance(DType dtype) { return dtype == DType::bfloat16 ? 4.2e-3 : 2e-4; }

using Multiply = std::function<void(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias)>;

// Sizes are rows, depth and columns. Each operand lies in rows and in columns, with gaps.
void check_products(const Multiply& multiply, const std::vector<Shape>& sizes, DType dtype = DType::float32,
                    DType result = DType::float32) {
  for (const Shape& size : sizes) {
    const auto matrix = [&](std::int64_t rows, std::int64_t columns, bool in_rows) {
      const Tensor x = randn({in_rows ? rows : columns, (in_rows ? columns : rows) + 3}).to(dtype);
      return in_rows ? x.narrow(1, 1, columns) : x.narrow(1, 2, rows).transpose(0, 1);
    };
    for (int layout = 0; layout < 4; ++layout) {
      INFO(size, " in layout ", layout);
      const Tensor a = matrix(size[0], size[1], layout % 2 == 0), b = matrix(size[1], size[2], layout < 2);
      const Tensor bias = layout % 3 == 0 ? randn({size[2]}).to(result) : Tensor();
      const Tensor expected = matmul(exact(a), exact(b)) + (bias.defined() ? exact(bias) : zeros({}));
      const Tensor out = unwritten(expected, result);
      multiply(out, a, b, bias);
      CHECK_CLOSE(out, expected, tolerance(result));
    }
  }
}

struct Passes {
  decltype(&cpu::winograd::conv2d) forward;
  decltype(&cpu::winograd::conv2d_input_grad) input_grad, weight_grad;
};

void check_convolution(const Passes& passes, const Shape& input, std::int64_t outputs, const Window& w,
                       DType dtype = DType::float32) {
  INFO(input, " to ", outputs, " by ", Shape{w.height, w.width}, ", stride ", Shape{w.stride_y, w.stride_x},
       ", padding ", Shape{w.pad_y, w.pad_x}, ", dilation ", Shape{w.dilation_y, w.dilation_x});
  const Tensor x = detail::as_image(randn(input).to(dtype)), bias = randn({outputs}).to(dtype);
  const Tensor weight = randn({outputs, input[1] / w.groups, w.height, w.width}).to(dtype);
  const Tensor exact_x = exact(x).requires_grad_(), exact_weight = exact(weight).requires_grad_();
  const Tensor expected =
      conv2d(exact_x, exact_weight, exact(bias),
             {{w.stride_y, w.stride_x}, {w.pad_y, w.pad_x}, {w.dilation_y, w.dilation_x}, w.groups});
  const Tensor grad = detail::as_image((randn(expected.shape()) / 4).to(dtype));
  expected.backward(exact(grad));

  const Tensor out = detail::as_image(unwritten(grad, dtype)), x_grad = detail::as_image(unwritten(x, dtype));
  const Tensor weight_grad = unwritten(weight, dtype);
  passes.forward(out, x, weight, bias, w);
  passes.input_grad(x_grad, grad, weight, w);
  passes.weight_grad(weight_grad, grad, x, w);
  CHECK_CLOSE(out, expected, tolerance(dtype));
  CHECK_CLOSE(x_grad, exact_x.grad(), tolerance(dtype));
  CHECK_CLOSE(weight_grad, exact_weight.grad(), tolerance(dtype));
}

void check_any_geometry(const Passes& passes, DType dtype, std::int64_t most_groups) {
  std::mt19937 engine(11);
  const auto pick = [&](std::vector<std::int64_t> choices) { return choices[engine() % choices.size()]; };
  for (int run = 0; run < 24; ++run) {
    const Window w{pick({1, 2, 3}), pick({1, 3, 4}), pick({1, 2, 4}), pick({1, 2, 3}),          pick({0, 1, 2}),
                   pick({0, 1, 4}), pick({1, 1, 2}), pick({1, 1, 2}), pick({1, 1, most_groups})};
    const Shape input{pick({1, 3}), w.groups * pick({1, 3, 16, 21}), pick({5, 8}), pick({7, 10})};
    check_convolution(passes, input, w.groups * pick({1, 11, 16, 24}), w, dtype);
  }
  check_convolution(passes, {1, 128, 3, 3}, 140, {2, 2, 2, 2, 1, 1}, dtype);  // a long filter, and many
  check_convolution(passes, {3, 2, 21, 20}, 5, {3, 3, 1, 1, 1, 1}, dtype);    // many pixels
}

}  // namespace

TEST_CASE("the products for small matrices and for vectors are right") {
  every_way([] {
    check_products([](auto... x) { cpu::small_product(cpu::product_of(x...)); },
                   {{1, 1, 1}, {3, 7, 16}, {11, 301, 35}, {200, 10, 9}});
    check_products([](auto... x) { cpu::vector_product(cpu::product_of(x...)); }, {{1, 70, 77}, {603, 26, 1}});
  });
}

TEST_CASE("the thin products are right, and add to what is there") {
  every_way([] {
    const auto thin = [](const Tensor& out, const auto&... rest) {
      REQUIRE(cpu::suits_thin_product(cpu::product_of(out, rest...)));
      cpu::thin_product(cpu::product_of(out, rest...), out.device());
    };
    check_products(thin, {{9, 259, 131}, {131, 5, 259}});
    const auto adding = [](const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias) {
      out.detach().copy_(bias.defined() ? bias.expand(out.shape()) : zeros(out.shape()));
      REQUIRE(cpu::add_thin_product(cpu::product_of(out, a, b, {}), out.device()));
    };
    check_products(adding, {{131, 5, 259}});
  });
}

TEST_CASE("Winograd's convolution is right") {
  every_way([] {
    const Passes passes{cpu::winograd::conv2d, cpu::winograd::conv2d_input_grad, cpu::winograd::conv2d_weight_grad};
    check_convolution(passes, {3, 16, 11, 13}, 32, {3, 3, 1, 1, 1, 0});
    check_convolution(passes, {1, 32, 16, 15}, 16, {3, 3, 1, 1, 2, 1});
    REQUIRE(cpu::winograd::tile_side(zeros({3, 16, 11, 11})) == 2);
    REQUIRE(cpu::winograd::tile_side(zeros({15, 16, 11, 11})) == 4);
    check_convolution(passes, {15, 16, 11, 11}, 32, {3, 3, 1, 1, 1, 1});
    check_convolution(passes, {2, 48, 5, 6}, 32, {3, 3, 1, 1, 1, 1});  // fewer tiles than channels
    for (const Window& twice_the_stride : {Window{4, 4, 2, 2, 1, 1}, {2, 6, 1, 3, 0, 7}, {8, 4, 4, 2, 2, 0}}) {
      check_convolution(passes, {2, 16, 19, 21}, 16, twice_the_stride);
      check_convolution(passes, {1, 16, 9, 8}, 32, twice_the_stride);
    }
    check_convolution(passes, {4, 32, 24, 23}, 16, {3, 3, 1, 1, 0, 2});
  });
}

TEST_CASE("the convolution over patches is right") {
  every_way([] {
    check_any_geometry({cpu::patches::conv2d, cpu::patches::conv2d_input_grad, cpu::patches::conv2d_weight_grad},
                       DType::float32, 1);
  });
}

#ifdef SHOAL_ONEDNN
TEST_CASE("oneDNN's products and convolutions are right, in bfloat16 too where it has that") {
  const DeviceGuard guard("cpu");
  const std::vector<Shape> sizes{{1, 1, 1}, {1, 70, 9}, {9, 70, 1}, {5, 1, 7}, {37, 301, 35}};
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    if (dtype == DType::bfloat16 && !cpu::onednn::has_bfloat16()) return;
    INFO(dtype);
    check_products(cpu::onednn::matmul, sizes, dtype, dtype);
    if (dtype == DType::bfloat16) check_products(cpu::onednn::matmul, sizes, dtype, DType::float32);
    check_any_geometry({cpu::onednn::conv2d, cpu::onednn::conv2d_input_grad, cpu::onednn::conv2d_weight_grad}, dtype,
                       2);
  }
}
#endif
