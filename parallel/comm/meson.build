sources += files(
  'control.cpp', 'environment.cpp', 'group.cpp', 'join.cpp', 'process_group.cpp', 'rendezvous.cpp', 'ring.cpp',
  'socket.cpp', 'socket_control.cpp', 'store.cpp',
)
gloo_dep = cxx.find_library('gloo', has_headers: 'gloo/transport/tcp/device.h', required: get_option('gloo'))
sources += files(gloo_dep.found() ? 'gloo.cpp' : 'no_gloo.cpp')
core_deps += gloo_dep
