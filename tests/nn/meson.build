suites += {'nn': files('module_test.cpp')}
device_suites += 'nn'
