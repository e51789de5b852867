"""Under the simulation, a process that a test starts is part of that test.

It is told of a folder, in which it notes what it does. The test's own process reads that after each phase.
"""

#: A file of eight bytes, which every child maps, and sets when it uses a device.
USED_FILE = "used"
#: A trail that all children share: their limits, their deaths, and the process groups that they join.
EVENTS_FILE = "events"
#: What a launched script is called in its process, and in one that multiprocessing has spawned.
SCRIPT_NAMES = ("__main__", "__mp_main__")
