sources += files(
  'data_parallel.cpp', 'gather.cpp', 'parallel_apply.cpp', 'replica_peers.cpp', 'replicate.cpp', 'scatter.cpp',
)
install_headers('data_parallel.h', 'nested.h', 'steps.h', subdir: 'shoal/parallel')
