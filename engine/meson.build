sources += files(
  'allocator.cpp', 'backward.cpp', 'checkpoint.cpp', 'copy.cpp', 'device.cpp', 'file.cpp', 'gpu_modes.cpp',
  'gradcheck.cpp', 'graph.cpp', 'link.cpp', 'plugin.cpp', 'recorder.cpp', 'shape.cpp', 'strided.cpp', 'tensor.cpp',
  'thread_state.cpp', 'workers.cpp', 'cpu/backend.cpp', 'cpu/map.cpp', 'cpu/threads.cpp',
)
install_headers('autograd.h', 'device.h', 'dtype.h', 'error.h', 'gpu_modes.h', 'random.h', 'shape.h', 'tensor.h',
  subdir: 'shoal/engine')
