sources += files('clip.cpp', 'optimizer.cpp', 'rules.cpp', 'stateful.cpp')
install_headers('optimizer.h', subdir: 'shoal/optim')
