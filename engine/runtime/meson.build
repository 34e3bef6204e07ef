sources += files('lifetime.cpp', 'recorder.cpp', 'recycled.cpp', 'task_context.cpp', 'warn.cpp', 'workers.cpp')
