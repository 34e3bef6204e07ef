
executable('all_reduce', 'all_reduce.cpp', dependencies: program_deps, override_options: program_options)
executable('read_csv', 'read_csv.cpp', dependencies: shoal_dep, override_options: program_options)
