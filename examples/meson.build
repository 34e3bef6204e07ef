# The library does the heavy work, so the programs that call it compile lightly.
program_deps = [shoal_dep, fmt_dep, cli_dep]
program_options = ['optimization=1']

examples = {}
foreach name : [
  'cnn',
  'distributed',
  'ensemble',
  'regression',
  'transformer',
]
  examples += {name: executable(name, name + '.cpp', dependencies: program_deps, override_options: program_options)}
endforeach
