sources += files('layout.cpp', 'read.cpp')
install_headers('table.h', subdir: 'shoal/data/csv')
