suites += {'nn': files('groups_test.cpp', 'layers_test.cpp', 'module_test.cpp', 'optimizer_test.cpp')}
device_suites += 'nn'
suites += {'sequences': files('sequences_test.cpp')}
device_suites += 'sequences'
