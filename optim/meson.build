sources += files('optimizer.cpp')
install_headers('optimizer.h', subdir: 'shoal/optim')
