
executable('all_reduce', 'all_reduce.cpp', dependencies: program_deps, override_options: program_options)
