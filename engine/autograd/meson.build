sources += files(
  'backward.cpp', 'batch.cpp', 'checkpoint.cpp', 'formula.cpp', 'grad.cpp', 'gradcheck.cpp', 'gradient_use.cpp', 'graph.cpp',
)
