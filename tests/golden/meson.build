suites += {'golden': files('golden_test.cpp', 'runners.cpp', 'elementwise.cpp', 'shapes.cpp', 'networks.cpp', 'modules.cpp',
  'models.cpp')}
device_suites += 'golden'
configure_file(input: 'folder.h.in', output: 'folder.h', configuration: {'folder': meson.current_source_dir()})

executable('resnet18_logits', 'resnet18.cpp', dependencies: shoal_dep, override_options: ['optimization=0'])
