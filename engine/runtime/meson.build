sources += files('lifetime.cpp', 'recorder.cpp', 'task_context.cpp', 'warn.cpp', 'workers.cpp')
