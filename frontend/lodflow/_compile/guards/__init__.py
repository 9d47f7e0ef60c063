"""Guards: the Python state that a trace depended on, checked before the trace is used again.

`bytecode` lists what each line reads and stores. `watcher` follows the lines that run during a
trace and looks those names up. `conditions` checks the results before each call.
"""
