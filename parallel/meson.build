sources += files(
  'data_parallel.cpp', 'gather.cpp', 'parallel_apply.cpp', 'replicate.cpp', 'scatter.cpp',
)
sources += files('replicas/peers.cpp')
subdir('bucketed')
install_headers('data_parallel.h', 'nested.h', 'steps.h', subdir: 'shoal/parallel')

subdir('comm')
sources += files('distributed/gradient_sync.cpp', 'distributed/reducer.cpp', 'distributed/wrapper.cpp')
install_headers('distributed.h', 'process_group.h', subdir: 'shoal/parallel')
shoal_run_sources = files('launch/children.cpp', 'launch/job.cpp', 'launch/main.cpp')

sources += files('pipeline/balance.cpp', 'pipeline/pipeline.cpp', 'pipeline/schedule.cpp', 'sharded/optimizer.cpp')
install_headers('pipeline.h', 'sharded_optimizer.h', subdir: 'shoal/parallel')

subdir('trace')
install_headers('trace.h', subdir: 'shoal/parallel')
