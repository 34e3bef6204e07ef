# Written from templates, so that installing needs no CMake.
foreach name : ['shoalConfig.cmake', 'shoalConfigVersion.cmake']
  configure_file(input: name + '.in', output: name, install_dir: get_option('libdir') / 'cmake/shoal', configuration: {
    'libdir': get_option('prefix') / get_option('libdir'),
    'includedir': get_option('prefix') / get_option('includedir'),
    'version': meson.project_version(),
  })
endforeach
