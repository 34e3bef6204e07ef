sources += files('init.cpp', 'layers.cpp', 'module.cpp', 'sequential.cpp', 'tree.cpp', 'unlisted.cpp')
install_headers('init.h', 'layers.h', 'module.h', 'safetensors.h', 'sequential.h', 'state_dict.h', subdir: 'shoal/nn')
