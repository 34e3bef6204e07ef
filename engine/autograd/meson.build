sources += files('backward.cpp', 'checkpoint.cpp', 'formula.cpp', 'gradcheck.cpp', 'gradient_use.cpp', 'grad.cpp', 'graph.cpp')
