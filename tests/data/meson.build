suites += {'data': files('arrays_test.cpp', 'csv_test.cpp', 'loader_test.cpp', 'parts_test.cpp', 'samples_test.cpp',
  'scalar_log_test.cpp')}
suites += {'checkpoints': files('../nn/safetensors_test.cpp', '../nn/state_test.cpp')}
device_suites += ['data', 'checkpoints']
