project('shoal', 'cpp',
  version: '0.2.0',
  meson_version: '>=1.0.1',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=3', 'b_pch=false'])

cxx = meson.get_compiler('cpp')
root = include_directories('.')
add_project_arguments('-DSHOAL_VERSION="@0@"'.format(meson.project_version()), language: 'cpp')

# None of these changes a result. They let loops with sqrt or a branch vectorize, and make int64 tensors wrap.
core_args = cxx.get_supported_arguments('-fopenmp-simd', '-fno-math-errno', '-fno-trapping-math', '-fwrapv',
  '-fno-semantic-interposition', '-Wno-pass-failed', '-Wno-psabi')

if cxx.get_id() == 'clang'
  add_project_arguments('-Wno-deprecated-declarations', language: 'cpp')  # libstdc++ 12's own stable_sort sets it off
endif
# -O3 compiles three times as slowly for no gain: the loops that matter ask to be vectorized.
if get_option('optimization') == '3'
  core_args += '-O2'
endif

threads_dep = dependency('threads')
fmt_dep = dependency('fmt', include_type: 'system')
if fmt_dep.version().version_compare('>=11')
  # The sources include <fmt/core.h>, which compiles quickly and in older versions has fmt::format.
  fmt_dep = declare_dependency(dependencies: fmt_dep, compile_args: '-includefmt/format.h')
endif
json_dep = dependency('nlohmann_json', include_type: 'system')
cli_dep = dependency('CLI11', include_type: 'system')
openmp_dep = get_option('openmp') ? dependency('openmp') : dependency('', required: false)
core_deps = [threads_dep, fmt_dep, json_dep, openmp_dep, dependency('zlib'), cxx.find_library('dl', required: false)]

# Each folder adds its files to `sources`, and installs its public headers.
sources = []
subdir('engine')
subdir('ops')
subdir('nn')
subdir('optim')
subdir('data')
subdir('data/images')
subdir('parallel')
install_headers('shoal.h', subdir: 'shoal')

shoal_lib = shared_library('shoal', sources,
  cpp_args: core_args,
  cpp_pch: 'engine/pch/system.h',
  link_args: cxx.get_supported_link_arguments('-Wl,-Bsymbolic-functions'),
  dependencies: core_deps,
  version: meson.project_version(),
  install: true)
shoal_dep = declare_dependency(link_with: shoal_lib, include_directories: root, dependencies: threads_dep)
meson.override_dependency('shoal', shoal_dep)
shoal_run = executable('shoal-run', shoal_run_sources,
  dependencies: [shoal_dep, fmt_dep, cli_dep],
  override_options: ['optimization=1'],
  install_rpath: '$ORIGIN' / '..' / get_option('libdir'),
  install: true)
shoal_trace = executable('shoal-trace', trace_tool_source,
  dependencies: [shoal_dep, fmt_dep, cli_dep],
  override_options: ['optimization=1'],
  install_rpath: '$ORIGIN' / '..' / get_option('libdir'),
  install: true)
import('pkgconfig').generate(
  name: 'shoal',
  description: 'Tensors, autograd and parallel training in C++20',
  version: meson.project_version(),
  libraries: ['-L${libdir}', '-Wl,-rpath,${libdir}', '-lshoal', '-pthread'],
  subdirs: 'shoal')
subdir('cmake')

summary('oneDNN', onednn_dep.found() ? 'yes' : 'no; convolutions and large products on the CPU will be slow')
summary('Gloo', gloo_dep.found() ? 'yes' : 'no; CPU ranks can be threads, but not processes')
summary('Images', have_images ? 'yes' : 'no; reading and writing PNG and JPEG needs libpng and TurboJPEG')

subdir('engine/cuda')
if have_cuda
  # Made here so that it lies beside the core, which opens it when a GPU is first asked for.
  cuda_plugin = shared_library('shoal_cuda', cuda_objects, link_whole: [cuda_host_code, attention_graphs],
    link_args: cuda_libraries, dependencies: [shoal_dep, fmt_dep], build_rpath: cuda_rpath,
    install_rpath: '$ORIGIN:' + cuda_rpath, install: true)
endif

if get_option('examples') and not meson.is_subproject()
  subdir('examples')
  subdir('bench')
  subdir('docs/lessons')
endif
# Its header decides: Debian's package has no .pc file, and its CMake config would need CMake.
doctest_dep = dependency('doctest', method: 'pkg-config', include_type: 'system', required: false)
if not meson.is_subproject() and cxx.has_header('doctest/doctest.h', dependencies: doctest_dep,
    required: get_option('tests'))
  subdir('tests')
else
  summary('Tests', 'no; they need doctest')
endif
