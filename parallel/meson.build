sources += files('gather.cpp', 'parallel_apply.cpp', 'replicate.cpp', 'scatter.cpp')
sources += files('replicas/arguments.cpp', 'replicas/call.cpp', 'replicas/peers.cpp')
install_headers('replicas/call.h', subdir: 'shoal/parallel/replicas')
subdir('bucketed')
install_headers('data_parallel.h', 'losses.h', 'nested.h', 'steps.h', subdir: 'shoal/parallel')

subdir('comm')
sources += files(
  'distributed/buckets.cpp', 'distributed/consistency.cpp', 'distributed/derived.cpp', 'distributed/digest.cpp',
  'distributed/forecast.cpp', 'distributed/losses.cpp', 'distributed/pass.cpp', 'distributed/registry.cpp',
  'distributed/shares.cpp', 'distributed/terms.cpp', 'distributed/totals.cpp', 'distributed/wrapper.cpp',
)
install_headers('distributed.h', 'process_group.h', subdir: 'shoal/parallel')
shoal_run_sources = files('launch/children.cpp', 'launch/job.cpp', 'launch/main.cpp')

sources += files('pipeline/ranks.cpp', 'pipeline/stages.cpp')
sources += files('pipeline/balance.cpp', 'pipeline/pipeline.cpp', 'pipeline/schedule.cpp', 'sharded/optimizer.cpp')
install_headers('pipeline.h', 'sharded_optimizer.h', subdir: 'shoal/parallel')

sources += files('sharded/each.cpp', 'sharded/gradients.cpp', 'sharded/shards.cpp', 'sharded/state.cpp')
install_headers('fully_sharded.h', subdir: 'shoal/parallel')

subdir('plan')
install_headers('plan.h', subdir: 'shoal/parallel')

subdir('trace')
install_headers('trace.h', subdir: 'shoal/parallel')
