# Compiled here for the CPU, and again for the CUDA plug-in.
portable_sources = files(
  'portable/elementwise.cpp', 'portable/index.cpp', 'portable/normalize.cpp', 'portable/pool.cpp',
  'portable/products.cpp', 'portable/random.cpp', 'portable/reduce.cpp', 'portable/softmax.cpp', 'portable/update.cpp',
  'portable/attention.cpp', 'portable/group_norm.cpp', 'portable/resize.cpp', 'portable/scan.cpp', 'portable/sort.cpp',
)
sources += portable_sources + files(
  'arithmetic.cpp', 'conv.cpp', 'create.cpp', 'index.cpp', 'loss.cpp', 'math.cpp', 'matmul.cpp', 'multi_tensor.cpp',
  'normalize.cpp', 'op.cpp', 'print.cpp', 'reduce.cpp', 'view.cpp', 'attention.cpp', 'classification.cpp',
  'derivatives.cpp', 'group_norm.cpp', 'members.cpp', 'norms.cpp', 'pick.cpp', 'pool.cpp', 'resize.cpp', 'scan.cpp',
  'slice.cpp', 'sort.cpp',
)
subdir('cpu')
install_headers('conv.h', 'create.h', 'index.h', 'loss.h', 'math.h', 'matmul.h', 'normalize.h', 'reduce.h',
  'attention.h', 'group_norm.h', 'resize.h',  subdir: 'shoal/ops')
