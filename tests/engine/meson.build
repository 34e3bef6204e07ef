suites += {'engine': files('autograd_test.cpp', 'tensor_test.cpp')}
device_suites += 'engine'
