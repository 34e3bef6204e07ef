sources += files('bucket.cpp', 'by_collectives.cpp', 'gpu_collectives.cpp', 'replicate.cpp')
