suites += {
  'control': files('control_test.cpp', 'environment_test.cpp', 'store_test.cpp'),
  'groups': files('collectives_test.cpp', 'distributed_test.cpp', 'mixed_losses_test.cpp', 'split_test.cpp',
    'training_test.cpp', '../distributed/exactness_test.cpp', '../distributed/programs_test.cpp',
    '../distributed/recipes_test.cpp', '../distributed/habits_test.cpp', '../distributed/reads_test.cpp',
    '../distributed/penalty_test.cpp', '../distributed/layouts_test.cpp', '../distributed/pipelines_test.cpp',
    '../distributed/warnings_test.cpp', '../sharded/training_test.cpp', '../sharded/state_test.cpp'),
}
device_suites += 'groups'
