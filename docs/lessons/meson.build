foreach name : [
  '1_autograd', '2_four_steps', '3_backward', '4_device_0', '5_ring', '6_buckets', '7_pipeline', '8_limits',
]
  lesson = executable(name, name + '.cpp', dependencies: [shoal_dep, fmt_dep], override_options: ['optimization=0'])
  test('lesson ' + name, lesson, suite: ['cpu', 'lessons'], timeout: 600)
  test('answer ' + name, lesson, args: '--answer', suite: ['cpu', 'lessons'], timeout: 600)
endforeach
