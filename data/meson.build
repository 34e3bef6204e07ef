sources += files(
  'collate.cpp', 'file.cpp', 'idx.cpp', 'input.cpp', 'loader.cpp', 'npy.cpp', 'order.cpp', 'prefetch.cpp',
  'safetensors.cpp', 'scalar_log.cpp', 'stored_array.cpp', 'zip.cpp',
)
install_headers('collate.h', 'files.h', 'loader.h', 'scalar_log.h', subdir: 'shoal/data')
subdir('csv')
