sources += files('files.cpp', 'folder.cpp', 'transforms.cpp')
install_headers('images.h', subdir: 'shoal/data/images')

png_dep = dependency('libpng', version: '>=1.6.32', include_type: 'system', required: get_option('images'))
jpeg_dep = dependency('libturbojpeg', version: '>=2.1', include_type: 'system', required: get_option('images'))
have_images = png_dep.found() and jpeg_dep.found()
if have_images
  # A library of its own keeps the flags of these two off the other files.
  core_deps += declare_dependency(link_whole: static_library('image_codecs', 'jpeg.cpp', 'png.cpp', cpp_args: core_args,
    include_directories: root, implicit_include_directories: false, dependencies: [fmt_dep, png_dep, jpeg_dep]))
else
  sources += files('no_codecs.cpp')
endif
