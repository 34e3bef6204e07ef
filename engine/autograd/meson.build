sources += files('backward.cpp', 'checkpoint.cpp', 'grad.cpp', 'gradcheck.cpp', 'gradient_use.cpp', 'graph.cpp')
# What a tensor knows of the batch.
sources += files(
  'batch.cpp', 'follow.cpp', 'formula.cpp', 'linear.cpp', 'marked_gradients.cpp', 'padding.cpp', 'quotient.cpp',
  'unseen.cpp',
)
