sources += files('kernels.cpp')
