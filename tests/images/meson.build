suites += {'images': files('transforms_test.cpp', 'folder_test.cpp', have_images ? 'files_test.cpp' : 'no_codecs_test.cpp')}
device_suites += 'images'
