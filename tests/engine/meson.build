suites += {'engine': files('autograd_test.cpp')}
device_suites += 'engine'
