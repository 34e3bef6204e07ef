// The kernels that a GPU runs in packs, tiles and chunks, against plain loops: at every alignment, and with ragged
// ends. The values are small integers, so that sums are exact in any order, and in bfloat16.
#include <algorithm>
#include <numeric>

#include "tests/check.h"

using namespace shoal;

namespace {

using std::int64_t;
using Numbers = std::vector<double>;

constexpr DType packed_dtypes[]{DType::float32, DType::bfloat16};

Numbers numbers(const Tensor& x) { return x.to_vector<double>(); }

// A dense tensor that starts `offset` elements after an aligned address.
Tensor integers(const Shape& shape, DType dtype, int64_t offset = 0, int64_t limit = 8) {
  const int64_t count = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  return randint(-limit, limit, {offset + count}).to(dtype).narrow(0, offset, count).view(shape);
}

}  // namespace

TEST_CASE("an element-wise op writes its elements and no others, whatever the alignment and the length") {
  for (const DType dtype : packed_dtypes) {
    for (const int64_t length : {1, 3, 4, 7, 8, 9, 31, 2053}) {
      for (const auto& [to, from] : {std::pair(0, 0), {0, 1}, {2, 0}, {3, 3}, {4, 8}, {8, 8}}) {
        INFO(dtype, ": ", length, " elements at ", to, " and ", from);
        const Tensor whole = integers({length + 20}, dtype), source = integers({length}, dtype, from);
        Numbers expected = numbers(whole);
        const Numbers terms = numbers(source);
        for (int64_t i = 0; i < length; ++i) expected[to + i] += terms[i];
        whole.narrow(0, to, length) += source;
        CHECK(numbers(whole) == expected);
      }
    }
  }
}

TEST_CASE("broadcasts, gaps between rows, masks and casts reach the right elements") {
  for (const DType dtype : packed_dtypes) {
    for (const int64_t width : {5, 16, 19}) {
      const Shape shape{2, 3, width};
      const Tensor x = integers({2, 3, 24}, dtype).narrow(2, 0, width);
      for (const Shape& other : {shape, Shape{width}, Shape{3, 1}, Shape{2, 1, width}, Shape{}}) {
        INFO(dtype, " ", shape, " with ", other);
        const Tensor y = integers(other, dtype);
        const Numbers a = numbers(x.to("cpu")), b = numbers(y.to("cpu").expand(shape));
        Numbers differences(a.size()), chosen(a.size());
        for (std::size_t i = 0; i < a.size(); ++i) {
          differences[i] = b[i] - a[i];
          chosen[i] = b[i] > 0 ? a[i] : b[i];
        }
        CHECK(numbers(y - x) == differences);
        CHECK(numbers(where(y > 0, x, y)) == chosen);
        for (const DType to : packed_dtypes) CHECK(numbers(zeros(shape, {.dtype = to}).copy_(y)) == b);
      }
    }
  }
}

TEST_CASE("a transposing copy is right in whole and ragged tiles, with a batch and a cast") {
  for (const Shape& shape : {Shape{1, 64, 64}, Shape{2, 65, 130}, Shape{3, 16, 49}, Shape{2, 100, 3}}) {
    for (const DType from : packed_dtypes) {
      const int64_t batch = shape[0], rows = shape[1], columns = shape[2];
      const Tensor x = integers(shape, from, 1, 128);
      const Numbers values = numbers(x);
      Numbers swapped, reversed;
      for (int64_t i = 0; i < x.numel(); ++i) {
        swapped.push_back(values[(i / (rows * columns) * rows + i % rows) * columns + i / rows % columns]);
        reversed.push_back(values[(i % batch * rows + i / batch % rows) * columns + i / (batch * rows)]);
      }
      for (const DType to : packed_dtypes) {
        INFO(shape, " from ", from, " to ", to);
        CHECK(numbers(zeros({batch, columns, rows}, {.dtype = to}).copy_(x.transpose(1, 2))) == swapped);
        CHECK(numbers(zeros({columns, rows, batch}, {.dtype = to}).copy_(x.transpose(0, 2))) == reversed);
      }
    }
  }
  const Tensor x = integers({20, 3, 70}, DType::float32);  // the source lies along the outermost loop
  CHECK(numbers(x.transpose(0, 2).contiguous()) == numbers(x.to("cpu").transpose(0, 2)));
}

TEST_CASE("pooling and its gradient are rounded once, for windows that overlap, touch or leave gaps") {
  constexpr int64_t images = 3, height = 7, width = 6;
  struct Geometry {
    int64_t size, stride, pad;
  };
  for (const DType dtype : packed_dtypes) {
    for (const auto& [size, stride, pad] : {Geometry{2, 2, 0}, {3, 2, 1}, {4, 1, 2}, {2, 3, 1}}) {
      for (const auto& [channels, offset] : {std::pair(16, 0), {4, 0}, {11, 0}, {8, 1}}) {
        INFO(dtype, ": window ", size, ", stride ", stride, ", ", channels, " channels at ", offset);
        const Tensor x = integers({images, height, width, channels}, dtype, offset, 100)
                             .permute({0, 3, 1, 2})
                             .detach()
                             .requires_grad_();
        const Pool2dOptions options{.stride = stride, .padding = pad};
        const Tensor largest = max_pool2d(x, size, options), average = avg_pool2d(x, size, options);
        const int64_t unit = size == 3 ? 9 : 1;  // so that a ninth is exact
        const Tensor grad = integers(largest.shape(), dtype, 0, 256 / unit) * unit;
        const Numbers in = numbers(x), given = numbers(grad);
        Numbers maxima(given.size()), sums(given.size()), to_maxima(in.size()), to_all(in.size());
        for (int64_t o = 0, across = grad.size(3), down = grad.size(2); o < grad.numel(); ++o) {
          int64_t best = -1;
          for (int64_t place = 0; place < size * size; ++place) {
            const int64_t row = o / across % down * stride - pad + place / size,
                          column = o % across * stride - pad + place % size;
            if (row < 0 || row >= height || column < 0 || column >= width) continue;
            const int64_t at = (o / (across * down) * height + row) * width + column;
            if (best < 0 || in[at] > in[best]) best = at;
            sums[o] += in[at];
            to_all[at] += given[o];
          }
          maxima[o] = in[best];
          to_maxima[best] += given[o];
        }
        const auto once = [&](const Numbers& exact, int64_t divisor) {
          return (tensor<double>(exact, {std::ssize(exact)}).to(DType::float32) / divisor).to(dtype);
        };
        const auto gradient = [&](const Tensor& y) { return autograd::grad(y, {x}, {.grad = grad})[0].flatten(); };
        CHECK(numbers(largest) == maxima);
        CHECK_CLOSE(average.flatten(), once(sums, size * size), 0);
        CHECK_CLOSE(gradient(largest), once(to_maxima, 1), 0);
        CHECK_CLOSE(gradient(average), once(to_all, size * size), 0);
      }
    }
  }
}

TEST_CASE("an embedding's gradient has every term, for rare, common and padding indices") {
  for (const int64_t count : {5, 33, 64, 1100}) {
    for (const int64_t features : {1, 6, 8}) {
      INFO(count, " indices, ", features, " features");
      const Tensor draws = randint(0, 100, {count}), indices = masked_fill(draws, draws >= 50, 1);
      const Tensor table = zeros({50, features}).requires_grad_(), grad = integers({count, features}, DType::float32);
      const Numbers rows = numbers(indices), terms = numbers(grad);
      Numbers expected(table.numel());
      for (const int padding : {0, 1, 2}) {  // each pass adds to the last one's gradient
        embedding(indices, table, padding).backward(grad);
        for (int64_t i = 0; i < grad.numel(); ++i) {
          if (const auto row = static_cast<int64_t>(rows[i / features]); row != padding)
            expected[row * features + i % features] += terms[i];
        }
        CHECK(numbers(table.grad()) == expected);
      }
    }
  }
}

TEST_CASE("scatter_add and index_add have every term, along each dimension") {
  for (const DType dtype : {DType::float32, DType::int64}) {
    for (const Shape& shape : {Shape{1, 700, 1}, Shape{3, 70, 1}, Shape{2, 100, 4}, Shape{2, 9, 3}}) {
      INFO(dtype, " ", shape);
      const int64_t count = shape[1], inner = shape[2], length = 3;
      const Tensor x = integers({shape[0], length, inner}, dtype), source = integers(shape, dtype);
      const Tensor each = randint(0, length, shape), shared = randint(0, length, {count});
      const Numbers terms = numbers(source), own = numbers(each), common = numbers(shared);
      Numbers scattered = numbers(x), added = scattered;
      for (int64_t i = 0; i < source.numel(); ++i) {
        const auto at = [&](double row) {
          return (i / (count * inner) * length + static_cast<int64_t>(row)) * inner + i % inner;
        };
        scattered[at(own[i])] += terms[i];
        added[at(common[i / inner % count])] += terms[i];
      }
      CHECK(numbers(scatter_add(x, 1, each, source)) == scattered);
      CHECK(numbers(index_add(x, 1, shared, source)) == added);
    }
  }
}

TEST_CASE("sorting is stable in rows of one run and of several") {
  for (const int64_t length : {511, 512, 513, 1024, 2100}) {
    const Tensor x = integers({2, length}, DType::float32);
    const Numbers values = numbers(x[1]);
    Numbers order(length);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](double i) { return values[static_cast<std::size_t>(i)]; });
    CHECK(numbers(sort(x, 1, true).indices[1]) == order);
    order.resize(3);
    CHECK(numbers(topk(x, 3).indices[1]) == order);
  }
}

TEST_CASE("an update reaches every element of parameters that are unaligned or end within a pack") {
  for (const DType dtype : packed_dtypes) {
    for (const bool adam : {false, true}) {
      std::vector<Tensor> parameters, expected;
      for (const auto& [length, offset] : {std::pair(3, 0), {37, 1}, {64, 0}, {4096 + 13, 0}, {4096 + 8, 3}}) {
        const Tensor parameter = integers({length}, dtype, offset).detach().requires_grad_();
        const Tensor grad = integers({length}, dtype) * 2 + 1;
        parameter.backward(grad);
        parameters.push_back(parameter);
        expected.push_back(parameter.detach() - (adam ? sign(grad) : grad) / 2);  // Adam's first step is the rate
      }
      adam ? optim::Adam(parameters, {.lr = 0.5}).step() : optim::SGD(parameters, {.lr = 0.5, .momentum = 0.9}).step();
      for (std::size_t i = 0; i < parameters.size(); ++i) CHECK_CLOSE(parameters[i], expected[i]);
    }
  }
}
