suites += {'ops': files('advice_test.cpp', 'bfloat16_test.cpp', 'edge_test.cpp', 'error_test.cpp', 'gradient_test.cpp',
  'kernel_test.cpp', 'numbers_test.cpp', 'packs_test.cpp', 'rows_test.cpp')}
device_suites += 'ops'
suites += {'tuned': files('tuned_test.cpp')}
