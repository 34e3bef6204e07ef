# The tests with real processes. The long ones are in soak.py.
test_rank = executable('rank', 'rank.cpp', dependencies: shoal_dep, override_options: ['optimization=0'])
launch_cases = [files('cases.py'), shoal_run, test_rank]
python = find_program('python3')

if gloo_dep.found()
  foreach ranks : ['1', '2', '3', '4', '7']
    test('groups of ' + ranks + ' processes', shoal_run, args: ['-n', ranks, test_programs['groups']],
      suite: ['cpu', 'processes'], timeout: 600)
  endforeach
  foreach cases : ['Launcher', 'Meeting', 'Failures', 'Interruptions']
    test(cases.to_lower(), python, args: ['-B', launch_cases, cases], suite: ['cpu', 'processes'], timeout: 600)
  endforeach
  test('stopping and resuming', python, args: ['-B', files('soak.py'), meson.project_build_root(), '--stops', '3'],
    depends: [shoal_run, test_rank], suite: ['cpu', 'processes'], timeout: 600)
else
  test('without Gloo', python, args: ['-B', launch_cases, 'WithoutGloo'], suite: ['cpu', 'processes'], timeout: 600)
endif
