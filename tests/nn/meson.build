suites += {'nn': files('module_test.cpp', 'optimizer_test.cpp')}
device_suites += 'nn'
