sources += files('all_gather.cpp', 'bucket.cpp', 'by_collectives.cpp', 'gpu_collectives.cpp', 'replicate.cpp')
