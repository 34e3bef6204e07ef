sources += files('gpu_collectives.cpp')
