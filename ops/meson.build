# Compiled here for the CPU, and again for the CUDA plug-in.
portable_sources = files(
  'portable/elementwise.cpp', 'portable/index.cpp', 'portable/normalize.cpp', 'portable/pool.cpp',
  'portable/products.cpp', 'portable/random.cpp', 'portable/reduce.cpp', 'portable/softmax.cpp', 'portable/update.cpp',
)
sources += portable_sources + files(
  'arithmetic.cpp', 'conv.cpp', 'create.cpp', 'index.cpp', 'loss.cpp', 'math.cpp', 'matmul.cpp', 'multi_tensor.cpp',
  'normalize.cpp', 'op.cpp', 'print.cpp', 'reduce.cpp', 'view.cpp',
)
subdir('cpu')
install_headers('conv.h', 'create.h', 'index.h', 'loss.h', 'math.h', 'matmul.h', 'normalize.h', 'reduce.h',
  subdir: 'shoal/ops')
