executable('all_reduce', 'all_reduce.cpp', dependencies: program_deps, override_options: program_options)
executable('read_csv', 'read_csv.cpp', dependencies: shoal_dep, override_options: program_options)
executable('workloads', 'workloads.cpp', dependencies: program_deps, override_options: program_options)
executable('ops', 'ops.cpp', dependencies: program_deps, override_options: program_options)
executable('large_ops', 'large_ops.cpp', dependencies: program_deps, override_options: program_options)
executable('growth', 'growth.cpp', dependencies: [shoal_dep, fmt_dep], override_options: program_options)
executable('peak', 'peak.cpp', include_directories: root, cpp_args: ['-ffp-contract=fast', '-Wno-psabi'], dependencies: openmp_dep,
  override_options: ['optimization=2'])
executable('tracing', 'tracing.cpp', dependencies: program_deps, override_options: program_options)
