"""`python tests/standins/amdsmi_releases.py 6.4.4 7.0.2` installs those releases of AMD's package for the tests.

Each goes to a folder of its own in the environment. On `sys.path` it would be part of every other test's machine.
"""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "amdsmi-releases")


def installed():
    return sorted(package.parent.name for package in FOLDER.glob("*/amdsmi"))


def install(release):
    # What the older ones require, only AMD's generator and command import.
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--target={FOLDER / release}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, f"amdsmi=={release}"], check=True)


if __name__ == "__main__" and sys.platform == "linux":
    for wanted in sys.argv[1:]:
        if wanted not in installed():
            install(wanted)
