sources += files('kernels.cpp', 'patches.cpp', 'pool.cpp', 'small_product.cpp', 'sort.cpp', 'thin_product.cpp',
  'winograd.cpp')

# oneDNN has no .pc file, and Debian's CMake config for it asks for OpenCL.
onednn_dep = cxx.find_library('dnnl', has_headers: 'dnnl.h', required: get_option('onednn').require(openmp_dep.found()))
if onednn_dep.found()
  sources += files('onednn.cpp')
  core_deps += declare_dependency(dependencies: onednn_dep, compile_args: '-DSHOAL_ONEDNN')
endif
