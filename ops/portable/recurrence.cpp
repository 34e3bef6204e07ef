// One time step of an LSTM or a GRU, with the gates in PyTorch's order.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T>
SHOAL_DEVICE T logistic(T x) {
  const T small = functor::exp_below_one(-std::fabs(x));
  return (x < 0 ? small : T(1)) / (1 + small);
}

template <class T, Cell cell>
struct Step {
  static constexpr int64_t terms = cell == Cell::lstm ? 4 : 3;

  static void forward(In h_out, In memory_out, In gates, In from_input, In from_hidden, In memory_in) {
    const int64_t n = h_out.size(1);
    const T *inputs = data<T>(from_input), *hiddens = data<T>(from_hidden), *before = data<T>(memory_in);
    T *h = data<T>(h_out), *memory = data<T>(memory_out), *all_kept = data<T>(gates);
    launch::rows(h_out.device(), h_out.size(0), 16 * n, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      const T *a = inputs + row * terms * n, *b = hiddens + row * terms * n;
      T* kept = all_kept + row * 4 * n;
      threads.each(n, [&](int64_t i) {
        const int64_t at = row * n + i, j = 2 * n + i, k = 3 * n + i;
        const T first = kept[i] = logistic(a[i] + b[i]), second = kept[n + i] = logistic(a[n + i] + b[n + i]);
        if (cell == Cell::lstm) {  // input, forget, candidate, output
          const T candidate = kept[j] = std::tanh(a[j] + b[j]), output = kept[k] = logistic(a[k] + b[k]);
          const T c = memory[at] = second * before[at] + first * candidate;
          h[at] = output * std::tanh(c);
        } else {  // reset, update, candidate, and what reset multiplies
          const T candidate = kept[j] = std::tanh(a[j] + first * b[j]);
          kept[k] = b[j];
          h[at] = memory[at] = candidate + second * (before[at] - candidate);
        }
      });
    });
  }

  static void backward(In to_input, In to_hidden, In carried, In grad, In later_grad, In gates, In memory_out,
                       In memory_in) {
    const int64_t n = grad.size(1);
    const T *g = data<T>(grad), *later = data<T>(later_grad), *all_kept = data<T>(gates), *memory = data<T>(memory_out),
            *before = data<T>(memory_in);
    T *inputs = data<T>(to_input), *hiddens = data<T>(to_hidden), *carry = data<T>(carried);
    launch::rows(grad.device(), grad.size(0), 8 * n, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      T *a = inputs + row * terms * n, *b = hiddens + row * terms * n;
      const T* kept = all_kept + row * 4 * n;
      threads.each(n, [&](int64_t i) {
        const int64_t at = row * n + i, j = 2 * n + i, k = 3 * n + i;
        const T first = kept[i], second = kept[n + i], candidate = kept[j], fourth = kept[k], dh = g[at] + later[at];
        const T squashed = cell == Cell::lstm ? std::tanh(memory[at]) : T(0);
        const T dm = carry[at] + (cell == Cell::lstm ? dh * fourth * (1 - squashed * squashed) : dh);
        carry[at] = dm * second;
        if (cell == Cell::lstm) {
          a[i] = dm * candidate * first * (1 - first);
          a[n + i] = dm * before[at] * second * (1 - second);
          a[j] = dm * first * (1 - candidate * candidate);
          a[k] = dh * squashed * fourth * (1 - fourth);
        } else {
          const T inner = a[j] = dm * (1 - second) * (1 - candidate * candidate);
          a[i] = b[i] = inner * fourth * first * (1 - first);
          a[n + i] = b[n + i] = dm * (before[at] - candidate) * second * (1 - second);
          b[j] = inner * first;
        }
      });
    });
  }
};

}  // namespace

void Portable::cell(Cell cell, In h, In memory, In gates, In from_input, In from_hidden, In before) const {
  dispatch_floating(h.dtype(), [&]<class T>(T) {
    const auto step = cell == Cell::lstm ? Step<T, Cell::lstm>::forward : Step<T, Cell::gru>::forward;
    step(h, memory, gates, from_input, from_hidden, before);
  });
}

void Portable::cell_grad(Cell cell, In to_input, In to_hidden, In carried, In grad, In later, In gates, In memory,
                         In before) const {
  dispatch_floating(grad.dtype(), [&]<class T>(T) {
    const auto step = cell == Cell::lstm ? Step<T, Cell::lstm>::backward : Step<T, Cell::gru>::backward;
    step(to_input, to_hidden, carried, grad, later, gates, memory, before);
  });
}

}  // namespace shoal::detail::SHOAL_BACKEND
