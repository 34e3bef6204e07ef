sources += files('recorder.cpp', 'task_context.cpp', 'warn.cpp', 'workers.cpp')
