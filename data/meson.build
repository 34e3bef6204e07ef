sources += files('csv.cpp', 'csv_layout.cpp', 'idx.cpp', 'loader.cpp', 'npy.cpp')
install_headers('files.h', 'loader.h', subdir: 'shoal/data')
