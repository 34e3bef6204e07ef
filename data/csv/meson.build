sources += files('layout.cpp', 'read.cpp', 'text_columns.cpp')
install_headers('table.h', subdir: 'shoal/data/csv')
