// What a kind of device computes for the ops. A kernel checks nothing and records nothing: the op has allocated the
// outputs, which come first. All tensors are on one device, may be empty, and are row-major unless it says otherwise.
// For a kernel that does not say that it takes bfloat16, the op widens that to float32.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "engine/philox.h"
#include "engine/tensor.h"
#include "ops/functors.h"
#include "ops/layer_kernels.h"

namespace shoal::detail {

// A tensor seen as [outer, length, inner], where `length` is the dimension worked on.
struct Extent {
  std::int64_t outer, length, inner;
};

// A window that slides over an image. `groups` is for convolutions.
struct Window {
  std::int64_t height, width, stride_y, stride_x, pad_y, pad_x, dilation_y = 1, dilation_x = 1, groups = 1;
};

enum class Side { left, right };
enum class Reducer { sum, max, min, variance, norm };
// On [a, b); with mean a and deviation b; b with probability a, and otherwise 0.
enum class Distribution { uniform, normal, bernoulli };

// The work of a kernel on many tensors. An entry is up to four dense tensors that lie alike in memory, and is not
// empty. No entry overlaps what another writes.
struct TensorList {
  struct Entry {
    std::int64_t numel;
    std::array<void*, 4> data;
  };
  Device device;
  DType dtype;
  std::vector<Entry> entries{};
};

// What BatchNorm keeps from batch to batch. The pair may be undefined, and so may the int64 count of batches.
struct Running {
  Tensor mean{}, variance{}, batches{};
  double momentum = 0;
};

struct SgdStep {
  double lr, momentum, weight_decay;
  bool nesterov;
};
struct AdamStep {
  double step_size, beta1, beta2, eps;  // step_size is lr over the first bias correction
  double root_correction;               // the square root of the second
  double weight_decay, shrink;          // Adam adds to the gradient; AdamW multiplies the parameter
};

// What clipping multiplies gradients by, unless it is 1 or more. The margin is PyTorch's 1e-6, which a tiny norm goes
// without, since it would be swamped.
SHOAL_ANYWHERE inline double clip_factor(double norm, double max_norm) {
  return norm == 0 ? 1 : max_norm / (norm + (norm < 1e-3 ? 0 : 1e-6));
}

// The list is a macro so that the interface and ops/portable/, which implements all of it, cannot drift apart.
// clang-format off
#define SHOAL_KERNELS(KERNEL) \
  SHOAL_LAYER_KERNELS(KERNEL)                                                                                          \
  /* Element-wise, on one shape with any strides. The output may be one of the inputs. Also bfloat16. */               \
  KERNEL(unary(const functor::Unary& op, In out, In x))                                                                \
  KERNEL(unary_grad(const functor::Unary& op, In out, In grad, In kept))                                               \
  /* For Arithmetic, `out` and one of a and b may be bfloat16 while the other is float32. */                           \
  KERNEL(binary(const functor::Binary& op, In out, In a, In b))                                                        \
  KERNEL(binary_grad(const functor::Binary& op, Side side, In out, In grad, double grad_factor, In a, In b))           \
  KERNEL(compare(const functor::Comparison& op, In out, In a, In b))                                                   \
  KERNEL(where(In out, In mask, In yes, In no))                                                                        \
  /* The same with a number on one side. As in PyTorch, only a comparison first rounds it to bfloat16. */              \
  KERNEL(with_number(const functor::Arithmetic& op, In out, In x, Scalar number, Side side))                           \
  KERNEL(compare_with_number(const functor::Comparison& op, In out, In x, Scalar number, Side side))                   \
  KERNEL(where_with_number(In out, In mask, In x, Scalar number, Side side))                                           \
  /* Only extremes take bytes. A floating sum is divided by `divisor`, as are a variance's squared deviations. */      \
  /* Only sums take bfloat16, and give that or float32. */                                                             \
  KERNEL(reduce(Reducer reducer, In out, In x, Extent extent, double divisor))                                         \
  KERNEL(arg_extreme(Reducer reducer, In out, In x, Extent extent))                                                    \
  /* out[j] = a[j] out[j - 1] + b[j], or from the end. No `a` is ones; with no `b` it is a running product. */         \
  KERNEL(recurrence(In out, In a, In b, Extent extent, bool reverse))                                                  \
  /* x is [rows, n] and not empty; `out` is [rows, k], and gets the places of each row's first k in order. */          \
  KERNEL(sort(In out, In x, bool descending))                                                                          \
  /* From here to batch_norm_grad, x or the logits may be bfloat16, as are then the results of their shape. All */     \
  /* else is float32 for those. Softmax is over the last dimension; its y and y's gradient may be float32 too. */      \
  KERNEL(softmax(In y, In x, bool log))                                                                                \
  KERNEL(softmax_grad(In out, In grad, In y, bool log))                                                                \
  /* `stats` is [rows, 2]: the maximum, and the sum of exponentials. The total is a mean if the int64 `count` of */    \
  /* classes that are not ignored is asked for. `grad` has one value or one for each row, and is over any count. */    \
  KERNEL(cross_entropy(In losses, In stats, In logits, In classes, std::int64_t ignored))                              \
  KERNEL(total_loss(In total, In count, In losses, In classes, std::int64_t ignored))                                  \
  KERNEL(cross_entropy_grad(In out, In grad, In count, In stats, In logits, In classes, std::int64_t ignored))         \
  /* x is [rows, C]; `stats` is [rows, 2]: the mean, and one over the deviation. */                                    \
  KERNEL(layer_norm(In out, In stats, In x, In weight, In bias, double eps))                                           \
  KERNEL(layer_norm_grad(In out, In grad, In stats, In x, In weight))                                                  \
  KERNEL(layer_norm_parameter_grads(In weight_grad, In bias_grad, In grad, In stats, In x))                            \
  /* x is [rows, C]. `moments` has one float64 row per peer: C means, C sums of squared deviations, the count. */      \
  /* With none, the running pair is used. `stats` is C means, C of one over the deviation, the count. */               \
  /* `sums` is float64: C sums of grad, C of grad * normalized x, a zero; undefined where the stats are constants. */  \
  KERNEL(moments(In moments, In x))                                                                                    \
  KERNEL(batch_norm(In out, In stats, In x, In weight, In bias, In moments, const Running& running, double eps))       \
  KERNEL(batch_norm_sums(In sums, In weight_grad, In bias_grad, In grad, In stats, In x))                              \
  KERNEL(batch_norm_grad(In out, In grad, In stats, In x, In weight, In sums))                                         \
  /* `extent` is the table's; `indices` is 1-D, or if `each` has the picked tensor's shape. Bad indices are skipped. */\
  /* Also bfloat16. */                                                                                                 \
  KERNEL(pick(In picked, In table, In indices, Extent extent, bool each))                                              \
  KERNEL(pick_grad(In table, In picked, In indices, Extent extent, bool each))                                         \
  KERNEL(arange(In out, std::int64_t start, std::int64_t step))                                                        \
  /* out[i] = start + i * step, computed in double. `out` is floating. */                                              \
  KERNEL(ramp(In out, double start, double step))                                                                      \
  /* `out` is dense. Each uses at most as many of the generator's blocks as `out` has elements, and two more. */       \
  KERNEL(random(In out, Generator generator, Distribution distribution, double a, double b))                           \
  KERNEL(random_integers(In out, Generator generator, std::int64_t low, std::int64_t high))                            \
  /* `weights` is [rows, n]. A row that is no distribution gives -1. */                                                \
  KERNEL(multinomial(In out, In weights, Generator generator))                                                         \
  /* [M, K] by [K, N], or a batch of each. A matrix of a or b is row-major or column-major, maybe with gaps; the */    \
  /* batch stride is anything; no size is 0. `bias` is [N] or undefined. Floating or int64. */                         \
  /* With a and b in bfloat16, `out` and `bias` are both that or both float32. */                                      \
  KERNEL(matmul(In out, In a, In b, In bias))                                                                          \
  /* out += a b, for floating matrices as above and no batch. */                                                       \
  KERNEL(add_matmul(In out, In a, In b))                                                                               \
  /* Images have NCHW shapes, lie in memory as NHWC and are not empty. `bias` may be undefined. Also bfloat16. */      \
  /* On a GPU, a weight and its gradient may have any strides. */                                                      \
  KERNEL(conv2d(In out, In x, In weight, In bias, const Window& window))                                               \
  KERNEL(conv2d_input_grad(In out, In grad, In weight, const Window& window))                                          \
  KERNEL(conv2d_weight_grad(In out, In grad, In x, const Window& window))                                              \
  /* `places` (uint8 or int64) is where in its window each maximum was; max_pool2d may be given none. Also bfloat16. */\
  KERNEL(max_pool2d(In out, In places, In x, const Window& window))                                                    \
  KERNEL(max_pool2d_grad(In out, In grad, In places, const Window& window))                                            \
  KERNEL(avg_pool2d(In out, In x, const Window& window))                                                               \
  KERNEL(avg_pool2d_grad(In out, In grad, const Window& window))                                                       \
  /* Many tensors at once. Each entry has a parameter, its gradient, and then the velocity (null without momentum) */  \
  /* or the two averages. All of these take bfloat16. */                                                               \
  KERNEL(sgd(const TensorList& list, const SgdStep& step))                                                             \
  KERNEL(adam(const TensorList& list, const AdamStep& step))                                                           \
  /* Each entry has a target and a source. copy_each takes any dtype, and a null source for zeros. */                  \
  KERNEL(copy_each(const TensorList& list))                                                                            \
  KERNEL(add_each(const TensorList& list))                                                                             \
  /* Each entry has one floating tensor. `norm` is one float64: theirs together, or that of a larger whole. */         \
  KERNEL(joint_norm(In norm, const TensorList& list))                                                                  \
  KERNEL(clip_each(const TensorList& list, In norm, double max_norm))
// clang-format on

class FusedKernels;

class Kernels {
 public:
  using In = const Tensor&;
  virtual ~Kernels() = default;

#define SHOAL_DECLARE(signature) virtual void signature const = 0;
  SHOAL_KERNELS(SHOAL_DECLARE)
#undef SHOAL_DECLARE

  // An Error if an int64 index other than `ignored` is outside [0, limit). `message` is a literal that formats the
  // index and the limit. A device that runs ahead of the host throws at the next wait instead.
  virtual void check_indices(In indices, std::int64_t limit, std::int64_t ignored, const char* message) const = 0;

  // Null if the device has none, as a CPU has not. See fused_kernels.h.
  virtual const FusedKernels* fused() const { return nullptr; }
};

const Kernels& kernels(Device device);
const Kernels& cpu_kernels();

}  // namespace shoal::detail
