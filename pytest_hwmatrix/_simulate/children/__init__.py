"""Under the simulation, a process that a test starts is part of that test.

It is told of a folder, in which it notes what it does. The test's own process reads that after each phase.
"""

#: Eight bytes that a child sets when it uses a device. They are mapped, so that this costs it no system call.
USE_FILE = "used"
#: The file of `_simulate/log.py`.
LOG_FILE = "log"
#: What a launched script is called in its process, and in one that multiprocessing has spawned.
SCRIPT_NAMES = ("__main__", "__mp_main__")
