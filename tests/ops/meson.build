suites += {'ops': files('error_test.cpp', 'gradient_test.cpp', 'kernel_test.cpp')}
device_suites += 'ops'
