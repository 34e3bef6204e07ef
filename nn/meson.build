sources += files('init.cpp', 'layers.cpp', 'module.cpp', 'sequential.cpp', 'tree.cpp', 'unlisted.cpp',
  'attention.cpp', 'recurrent.cpp')
install_headers('init.h', 'layers.h', 'module.h', 'safetensors.h', 'sequential.h', 'state_dict.h',
  'attention.h', 'recurrent.h', subdir: 'shoal/nn')
