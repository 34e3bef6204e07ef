sources += files('file.cpp', 'idx.cpp', 'loader.cpp', 'npy.cpp', 'safetensors.cpp', 'stored_array.cpp')
install_headers('files.h', 'loader.h', subdir: 'shoal/data')
subdir('csv')
