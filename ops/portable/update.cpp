// Kernels on many tensors at once: the optimizers' updates, clipping, and packing. The tensors' addresses travel in a
// table among the launch's arguments, so nothing is uploaded, and each tensor is cut into chunks that are worked on as
// rows.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

constexpr int64_t chunk_length = 4096;

// The same stretch of each of an entry's N tensors.
template <class T, int N>
struct Chunk {
  T* data[N];
  int length;
  int64_t number;  // in the whole list
};

// Calls body(chunk, threads) for a row of the launch.
template <class T, int N, class Body>
struct Table {
  // A GPU kernel's arguments may take 4 KiB.
  static constexpr int capacity = (4000 - sizeof(Body)) / (N * sizeof(T*) + sizeof(int64_t) + sizeof(int));

  // Clearing the arrays would take as long as a small model's whole update.
  explicit Table(Body each) : body(each) {}

  Body body;
  int64_t earlier_chunks = 0;  // in the list's earlier launches
  int size = 0;
  int first_row[capacity];
  int64_t numel[capacity];
  T* data[capacity][N];

  SHOAL_DEVICE void operator()(int64_t launched, launch::Row threads) const {
    const auto row = static_cast<int>(launched);
    int entry = 0;
    for (int end = size; end - entry > 1;) {
      const int middle = (entry + end) / 2;
      (first_row[middle] <= row ? entry : end) = middle;
    }
    const int64_t offset = (row - first_row[entry]) * chunk_length;
    Chunk<T, N> chunk{{}, static_cast<int>(lesser(numel[entry] - offset, chunk_length)), earlier_chunks + row};
    for (int k = 0; k < N; ++k) chunk.data[k] = data[entry][k] ? data[entry][k] + offset : nullptr;
    const Body local = body;  // its captures can now stay in registers
    local(chunk, threads);
  }
};

// One launch for each full table.
template <class T, int N, class Body>
void for_each_chunk(const TensorList& list, Body body) {
  Table<T, N, Body> table(body);
  for (auto entry = list.entries.begin(); entry != list.entries.end();) {
    int64_t rows = 0, numel = 0;
    for (table.size = 0; table.size < table.capacity && entry != list.entries.end(); ++table.size, ++entry) {
      table.first_row[table.size] = static_cast<int>(rows);
      table.numel[table.size] = entry->numel;
      for (int k = 0; k < N; ++k) table.data[table.size][k] = static_cast<T*>(entry->data[k]);
      rows += ceil_div(entry->numel, chunk_length);
      numel += entry->numel;
    }
    launch::rows<T>(list.device, rows, numel / rows, table);
    table.earlier_chunks += rows;
  }
}

template <class T>
void sgd_update(const TensorList& list, const SgdStep& step) {
  using W = Wide<T>;
  const W lr = W(step.lr), momentum = W(step.momentum), decay = W(step.weight_decay);
  const bool nesterov = step.nesterov;
  for_each_chunk<T, 3>(list, [=] SHOAL_DEVICE(Chunk<T, 3> chunk, launch::Row threads) {
    const T* grads = chunk.data[1];
    const auto decayed = [&](W grad, W weight) { return grad + (decay == 0 ? W(0) : decay * weight); };
    const auto plain = [&](int64_t, T& p, T grad) { p = T(p - lr * decayed(grad, p)); };
    const auto with_momentum = [&](int64_t, T& p, T grad, T& v) {
      const W g = decayed(grad, p), speed = momentum * v + g;
      v = T(speed);
      p = T(p - lr * (nesterov ? g + momentum * speed : speed));
    };
    if (!chunk.data[2]) return threads.packed(chunk.length, plain, chunk.data[0], grads);
    threads.packed(chunk.length, with_momentum, chunk.data[0], grads, chunk.data[2]);
  });
}

template <class T>
void adam_update(const TensorList& list, const AdamStep& step) {
  using W = Wide<T>;
  const W size = W(step.step_size), eps = W(step.eps), correction = W(1 / step.root_correction);
  const W beta2 = W(step.beta2), rate1 = W(1 - step.beta1), rate2 = W(1 - step.beta2);
  const W decay = W(step.weight_decay), shrink = W(step.shrink);
  for_each_chunk<T, 4>(list, [=] SHOAL_DEVICE(Chunk<T, 4> chunk, launch::Row threads) {
    const T* grads = chunk.data[1];
    const auto update = [&](int64_t, T& p, T grad, T& m, T& v) {
      const W weight = p;
      const W g = grad + (decay == 0 ? W(0) : decay * weight);
      const W first = m + rate1 * (g - m);
      const W second = beta2 * v + rate2 * g * g;
      m = T(first);
      v = T(second);
      p = T(weight * shrink - size * first / (std::sqrt(second) * correction + eps));
    };
    threads.packed(chunk.length, update, chunk.data[0], grads, chunk.data[2], chunk.data[3]);
  });
}

template <class T>
void copy_chunks(const TensorList& list) {
  for_each_chunk<T, 2>(list, [] SHOAL_DEVICE(Chunk<T, 2> chunk, launch::Row threads) {
    const T* source = chunk.data[1];
    const auto clear = [](int64_t, T& to) { to = 0; };
    const auto copy = [](int64_t, T& to, T from) { to = from; };
    source ? threads.packed(chunk.length, copy, chunk.data[0], source)
           : threads.packed(chunk.length, clear, chunk.data[0]);
  });
}

template <class T>
void add_chunks(const TensorList& list) {
  for_each_chunk<T, 2>(list, [] SHOAL_DEVICE(Chunk<T, 2> chunk, launch::Row threads) {
    const T* source = chunk.data[1];
    const auto add = [](int64_t, T& sum, T term) { sum = T(sum + term); };
    threads.packed(chunk.length, add, chunk.data[0], source);
  });
}

// The square of any float32 fits a double. Doubles are divided by the largest first.
template <class T>
SHOAL_DEVICE double norm_of(launch::Row threads, const T* x, int64_t count) {
  double unit = 1;
  if constexpr (sizeof(T) == sizeof(double)) {
    const double largest = threads.reduce(
        count, 0.0, [&](int64_t i) { return std::fabs(x[i]); }, Combine<functor::Maximum>{});
    if (largest > 0 && largest < HUGE_VAL) unit = largest;
  }
  const auto square = [&](int64_t, T element) {
    const double value = sizeof(T) == sizeof(double) ? element / unit : double(element);
    return value * value;
  };
  return unit * std::sqrt(threads.sum<double>(count, square, x));
}

template <class T>
void chunk_norms(In out, const TensorList& list) {
  double* norms = data<double>(out);
  for_each_chunk<T, 1>(list, [=] SHOAL_DEVICE(Chunk<T, 1> chunk, launch::Row threads) {
    const double norm = norm_of(threads, chunk.data[0], chunk.length);
    threads.once([&] { norms[chunk.number] = norm; });
  });
}

template <class T>
void clip_chunks(const TensorList& list, In whole_norm, double max_norm) {
  const double* norm = data<double>(whole_norm);
  for_each_chunk<T, 1>(list, [=] SHOAL_DEVICE(Chunk<T, 1> chunk, launch::Row threads) {
    const double factor = clip_factor(*norm, max_norm);
    if (factor >= 1) return;
    // A factor that is too small for a float is applied in two steps.
    const bool tiny = factor < 0x1p-100;
    const auto first = Wide<T>(tiny ? factor * 0x1p100 : factor), second = Wide<T>(tiny ? 0x1p-100 : 1);
    const auto scale = [&](int64_t, T& x) { x = T(x * first * second); };
    threads.packed(chunk.length, scale, chunk.data[0]);
  });
}

}  // namespace

void Portable::sgd(const TensorList& list, const SgdStep& step) const {
  dispatch_any_floating(list.dtype, [&]<class T>(T) { sgd_update<T>(list, step); });
}

void Portable::adam(const TensorList& list, const AdamStep& step) const {
  dispatch_any_floating(list.dtype, [&]<class T>(T) { adam_update<T>(list, step); });
}

void Portable::copy_each(const TensorList& list) const {
  dispatch_width(list.dtype, [&]<class T>(T) { copy_chunks<T>(list); });
}

void Portable::add_each(const TensorList& list) const {
  dispatch_any_floating(list.dtype, [&]<class T>(T) { add_chunks<T>(list); });
}

// The norm of the chunks' norms.
void Portable::joint_norm(In norm, const TensorList& list) const {
  int64_t chunks = 0;
  for (const TensorList::Entry& entry : list.entries) chunks += ceil_div(entry.numel, chunk_length);
  const Tensor norms = chunks == 1 ? norm : empty({chunks}, norm);
  dispatch_any_floating(list.dtype, [&]<class T>(T) { chunk_norms<T>(norms, list); });
  if (chunks > 1) joint_norm(norm, {list.device, DType::float64, {{chunks, {data(norms)}}}});
}

void Portable::clip_each(const TensorList& list, In norm, double max_norm) const {
  dispatch_any_floating(list.dtype, [&]<class T>(T) { clip_chunks<T>(list, norm, max_norm); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
