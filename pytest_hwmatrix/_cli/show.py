"""`hwmatrix show`."""

from argparse import Namespace

from pytest_hwmatrix._cli.console import print_json, progress
from pytest_hwmatrix._probe.detect import detect
from pytest_hwmatrix._report.overview import overview
from pytest_hwmatrix._settings import Settings


def run(options: Namespace, settings: Settings) -> int:
    with progress() as show:
        show("probing")
        inventory = detect(settings, refresh=options.refresh)
    if options.json:
        print_json(inventory)
    else:
        print(*overview(inventory), sep="\n")
    return 0
