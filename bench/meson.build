executable('all_reduce', 'all_reduce.cpp', dependencies: program_deps, override_options: program_options)
executable('read_csv', 'read_csv.cpp', dependencies: shoal_dep, override_options: program_options)
executable('workloads', 'workloads.cpp', dependencies: program_deps, override_options: program_options)
executable('ops', 'ops.cpp', dependencies: program_deps, override_options: program_options)
executable('large_ops', 'large_ops.cpp', dependencies: program_deps, override_options: program_options)
if onednn_dep.found()
  executable('floor', 'floor.cpp', cpp_args: core_args, dependencies: program_deps)
endif
executable('tracing', 'tracing.cpp', dependencies: program_deps, override_options: program_options)
