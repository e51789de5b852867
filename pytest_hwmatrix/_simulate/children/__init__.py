"""Under the simulation, a process that a test starts is part of that test.

It is told of a folder, in which it notes what it does. The test's own process reads that after each phase.
"""

#: Two flags of eight bytes, which the test's process maps, so that looking at them costs it no system call.
FLAGS_FILE = "flags"
#: Their offsets: a child has used a device, and there are new events.
IS_USED, HAS_NEWS = 0, 8
#: A trail that all children share: their limits, their deaths, and the process groups that they join.
EVENTS_FILE = "events"
#: What a launched script is called in its process, and in one that multiprocessing has spawned.
SCRIPT_NAMES = ("__main__", "__mp_main__")
