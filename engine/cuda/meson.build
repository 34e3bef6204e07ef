# Finds the toolkit and compiles the plug-in's kernels. Meson's own `cuda` language is not used: in 1.0 it tracks no
# headers, and cannot tell that a library is missing.
toolkit = {}
if not get_option('cuda').disabled() or get_option('simulated_cuda').enabled()
  finder = run_command(find_program('find_toolkit.py'), get_option('toolkit_dirs'), check: true)
  foreach line : finder.stdout().strip().split('\n')
    key = line.split('=')[0]
    toolkit += {key: line.replace(key + '=', '')}
  endforeach
endif

missing = []
foreach part : ['nvcc', 'cudart', 'cudart_include', 'cublas', 'cublas_include', 'cublasLt', 'cudnn', 'cudnn_include']
  missing += part in toolkit ? [] : part
endforeach
why_not = 'found no @0@ (-Dtoolkit_dirs names more folders)'.format(
  'nvcc' in missing ? 'working nvcc of CUDA 12 or later' : ', '.join(missing))
have_cuda = get_option('cuda').require(missing == [], error_message: why_not).allowed()
have_nccl = 'nccl' in toolkit and 'nccl_include' in toolkit
have_frontend = have_cuda and get_option('cudnn_frontend').require('frontend_include' in toolkit and 'nvrtc' in toolkit,
  error_message: 'found no cudnn_frontend.h, or no NVRTC (-Dtoolkit_dirs names more folders)').allowed()
if have_cuda
  summary('CUDA', toolkit['nvcc'] + (have_nccl ? ', with NCCL' : ', without NCCL'))
  summary('Fused attention', have_frontend ? 'yes' : 'no; attention on GPUs is faster with cudnn-frontend and NVRTC')
else
  summary('CUDA', 'no, building for the CPU only; ' + (get_option('cuda').disabled() ? 'disabled' : why_not))
endif

cuda_includes = []
cuda_libraries = []
library_folders = []
foreach name : ['cudart', 'cublas', 'cublasLt', 'cudnn', 'nccl', 'nvtx'] + (have_frontend ? ['nvrtc'] : [])
  folder = toolkit.get(name + '_include', '/usr/include')
  if folder != '/usr/include' and '-isystem' + folder not in cuda_includes
    cuda_includes += '-isystem' + folder
  endif
  if name in toolkit
    cuda_libraries += toolkit[name]
    folder = import('fs').parent(toolkit[name])
    library_folders += folder in library_folders ? [] : folder
  endif
endforeach
cuda_rpath = ':'.join(library_folders)
cuda_headers = declare_dependency(compile_args: cuda_includes)

cuda_sources = files('gpu.cpp', 'plugin.cpp', 'runtime.cpp', 'staging.cpp', '../../ops/cuda/cublas.cpp',
  '../../ops/cuda/cublas_lt.cpp', '../../ops/cuda/cudnn.cpp', '../../ops/cuda/cudnn_attention.cpp',
  '../../ops/cuda/descriptors.cpp')
cuda_sources += have_nccl ? files('../../parallel/comm/cuda/nccl.cpp', '../../parallel/bucketed/cuda/nccl.cpp') : []
cuda_sources += files('map_plan.cpp')
cuda_kernels = files('kernels.cu', '../../ops/cuda/kernels.cu')
cuda_kernel_args = ['-DSHOAL_LAUNCHERS="ops/cuda/launch.h"']

# Both the plug-in and its simulated twin in tests/ link these same objects.
if missing == []
  cuda_host_code = static_library('shoal_cuda_host', cuda_sources, include_directories: root,
    dependencies: [cuda_headers, fmt_dep], gnu_symbol_visibility: 'hidden', pic: true, build_by_default: false)
endif

if have_cuda
  # Apart from the rest, since the tests' stand-ins take its place. Optimizing it further only takes longer.
  attention_graphs = static_library('shoal_attention_graphs',
    '../../ops/cuda' / (have_frontend ? 'cudnn_frontend.cpp' : 'no_frontend.cpp'),
    cpp_args: have_frontend ? ['-idirafter', toolkit['frontend_include']] : [], include_directories: root,
    dependencies: cuda_headers, override_options: ['optimization=1'], gnu_symbol_visibility: 'hidden', pic: true)

  # Each architecture's machine code comes from its own PTX, or it would lack the newer instructions. The first and the
  # last PTX go in too, which the driver compiles for a GPU that is not listed.
  architectures = get_option('gpu_architectures')
  ccache = find_program('ccache', required: false)
  nvcc = (ccache.found() ? [ccache] : []) + [toolkit['nvcc'], '-std=c++20', '-O2', '--extended-lambda', '-lineinfo',
    '-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra', '-I' + meson.project_source_root()]
  foreach architecture : architectures
    code = architecture in [architectures[0], architectures[-1]] ? '[sm_@0@,compute_@0@]' : 'sm_@0@'
    nvcc += ('-gencode=arch=compute_@0@,code=' + code).format(architecture)
  endforeach
  nvcc += get_option('werror') ? ['-Werror=all-warnings'] : []
  foreach argument : cuda_includes
    nvcc += ['-isystem', argument.substring(8)]
  endforeach
  cuda_objects = []
  foreach source : cuda_kernels + portable_sources
    object = 'kernels_@0@_@1@.o'.format(cuda_objects.length(), import('fs').stem(source))
    cuda_objects += custom_target(object, input: source, output: object, depfile: object + '.d',
      command: [nvcc, cuda_kernel_args, '-MD', '-MF', '@DEPFILE@', '-x', 'cu', '-c', '@INPUT@', '-o', '@OUTPUT@'])
  endforeach
endif
