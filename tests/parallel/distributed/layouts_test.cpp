// A loss may move the batch to any dimension before it reduces. Random chains of ops that keep the rows apart are
// exact, and give no warning.
#include <random>

#include "tests/parallel/comm/groups.h"

using namespace shoal;

namespace {

// No choice depends on the number of rows, so one seed gives every shard the same ops.
struct Chain {
  int below(int limit) { return static_cast<int>(engine() % limit); }
  int other() {
    const int dim = below(x.dim() - 1);
    return dim < batch ? dim : dim + 1;
  }
  Tensor constant(const Shape& shape) const {
    return sin(arange(zeros(shape).numel(), {x.dtype(), x.device()}) + 1).reshape(shape);
  }
  void set(const Tensor& next, int place) {
    x = next;
    batch = place;
  }
  void without(int dim, const Tensor& next) { set(next, batch - (batch > dim ? 1 : 0)); }
  void with(int dim, const Tensor& next) { set(next, batch + (batch >= dim ? 1 : 0)); }

  Tensor x;
  int batch = 0;
  std::mt19937 engine;
};

Shape sizes_with(const Tensor& x, int dim, std::int64_t size) {
  Shape sizes;
  for (int d = 0; d <= x.dim(); ++d) sizes.push_back(d == dim ? size : x.size(d < dim ? d : d - 1));
  return sizes;
}

// Two matrices, which broadcast over a tensor of `dims` dimensions.
Shape stacked(std::int64_t rows, std::int64_t columns, int dims) {
  Shape sizes{2};
  for (int d = 2; d < dims; ++d) sizes.push_back(1);
  sizes.push_back(rows);
  sizes.push_back(columns);
  return sizes;
}

// Each is given a dimension that is not the batch.
using Link = std::pair<const char*, void (*)(Chain&, int)>;
constexpr Link links[] = {
    {"transpose", [](Chain& c, int d) { c.set(c.x.transpose(c.batch, d), d); }},
    {"unsqueeze", [](Chain& c, int d) { c.with(d, c.x.unsqueeze(d)); }},
    {"expand", [](Chain& c, int /*d*/) { c.with(0, c.x.expand(sizes_with(c.x, 0, 2))); }},
    {"repeat_along", [](Chain& c, int d) { c.with(d, c.x.unsqueeze(d).expand(sizes_with(c.x, d, 3))); }},
    {"stack",
     [](Chain& c, int d) {
       c.with(d, stack({c.x, tanh(c.x)}, d));
     }},
    {"broadcast", [](Chain& c, int /*d*/) { c.with(0, c.x * c.constant(stacked(1, 1, c.x.dim()))); }},
    {"cat",
     [](Chain& c, int d) {
       c.x = cat({c.x, sin(c.x)}, d);
     }},
    {"chunk", [](Chain& c, int d) { c.x = chunk(c.x, 2, d).back(); }},
    {"flip", [](Chain& c, int d) { c.x = flip(c.x, d); }},
    {"roll", [](Chain& c, int d) { c.x = roll(c.x, 1, d); }},
    {"cumsum", [](Chain& c, int d) { c.x = cumsum(c.x, d); }},
    {"softmax", [](Chain& c, int d) { c.x = softmax(c.x, d) + c.x; }},
    {"topk", [](Chain& c, int d) { c.x = topk(c.x, 1, d).values; }},
    {"centre", [](Chain& c, int d) { c.x = c.x - 0.5 * mean(c.x, d, true); }},
    {"sum", [](Chain& c, int d) { c.without(d, sum(c.x, d)); }},
    {"logsumexp", [](Chain& c, int d) { c.without(d, logsumexp(c.x, d)); }},
    {"gather", [](Chain& c, int d) { c.x = gather(c.x, d, argmax(c.x, d, true)); }},
    {"index_select",
     [](Chain& c, int d) {
       c.x = index_select(c.x, d, tensor({0, 0}).to(c.x.device()));
     }},
    {"index",
     [](Chain& c, int /*d*/) {
       if (c.batch > 0) c.with(0, c.x[zeros({2, 3}, {DType::int64, c.x.device()})]);
     }},
    {"diagonal",
     [](Chain& c, int d) {
       const Tensor square = c.x.unsqueeze(d) * c.x.unsqueeze(d + 1);
       c.without(d, diagonal(square, 0, d, d + 1));
     }},
    {"matmul",
     [](Chain& c, int d) {
       const int dims = c.x.dim();
       if (d == dims - 1) c.set(matmul(c.x, c.constant(stacked(c.x.size(d), 3, dims))), c.batch + 1);
       if (d == dims - 2) c.x = matmul(c.constant({2, c.x.size(d)}), c.x);
     }},
    {"gram",
     [](Chain& c, int /*d*/) {
       if (c.batch < c.x.dim() - 2) c.x = matmul(tanh(c.x), tanh(c.x).transpose(-1, -2));
     }},
};

using Ending = std::pair<const char*, Tensor (*)(Chain&)>;
constexpr Ending endings[] = {
    {"mean", [](Chain& c) { return mean(c.x * c.x); }},
    {"over the rows", [](Chain& c) { return sum(c.x * c.x) / c.x.size(c.batch); }},
    {"masked", [](Chain& c) { return sum(c.x * c.x * (c.x > 0.1)) / clamp_min(sum(c.x > 0.1), 1); }},
    {"rows first", [](Chain& c) { return sum(mean(c.x * c.x, c.batch)); }},
    {"rows last", [](Chain& c) { return mean(sqrt(1 + sum(c.x * c.x, c.other()))); }},
    {"mse_loss", [](Chain& c) { return mse_loss(c.x, ones_like(c.x)); }},
};

Tensor chained_loss(const Tensor& out, unsigned seed, std::string& text) {
  Chain chain{out.reshape({out.size(0), 3, 4}), 0, std::mt19937(seed)};
  text.clear();
  for (int length = 1 + chain.below(4); length > 0; --length) {
    const auto& [name, link] = links[chain.below(std::size(links))];
    const int dim = chain.other();
    link(chain, dim);
    if (chain.x.dim() == 1) chain.x = chain.x.unsqueeze(1);
    text += name + (" " + std::to_string(dim) + ", ");
    if (chain.x.dim() > 4) break;
  }
  const auto& [name, ending] = endings[chain.below(std::size(endings))];
  text += name;
  return ending(chain);
}

}  // namespace

TEST_CASE("property: the rows are followed through any chain of ops that keeps them apart" *
          doctest::skip(launched())) {
  const unsigned chains = programs(1000, 100);
  for (unsigned seed = 0; seed < chains; ++seed) {
    manual_seed(seed);
    nn::Linear plain(3, 12);
    plain.to(DType::float64);
    nn::Linear model = nn::clone(plain);
    const Tensor x = randn({5 + seed % 5, 3}, {.dtype = DType::float64});
    std::string text;
    chained_loss(plain(x), seed, text).backward();
    INFO(seed, ": ", text);
    const auto criterion = [seed](const Tensor& out, const Tensor& /*target*/) {
      std::string unused;
      return chained_loss(out, seed, unused);
    };
    const auto step = [&] { parallel::DataParallel(model, test::devices(2)).loss(criterion, x, x).backward(); };
    const std::string error = test::error_of(step);
    CHECK(error == "(no Error)");
    if (error == "(no Error)") CHECK_CLOSE(model.weight.grad(), plain.weight.grad(), 1e-9);
  }
}
