"""The habits of Gaudi's PyTorch bridge 1.19 (hpu/__init__.py, distributed/hccl/__init__.py, device.cpp).

A process takes one card: that of HLS_MODULE_ID, or else any that is free.
"""

import os

from standins.vendors import on_transfer, take

_PROPERTIES = "(sramSize=50331648, dramSize=102106132480, dramEnabled=1, fd=20, device_id=0, device_type=4)"


def install(device, folder, modules=(0, 1)):
    """`modules` are the ids of the cards that this container was given."""
    environment, mask = os.environ, os.environ.get("HABANA_VISIBLE_MODULES")
    device.module = None
    if int(environment.get("WORLD_SIZE", 1)) > 1 and "HLS_MODULE_ID" not in environment:
        rank = int(environment["LOCAL_RANK"])
        environment["HLS_MODULE_ID"] = mask.split(",")[rank] if mask else str(rank)

    def set_device(index):
        listed = environment.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
        if "HLS_MODULE_ID" in environment:  # which wins, without a word
            assert environment["HLS_MODULE_ID"] in (listed[index], *listed[: len(modules)]), "another module is set"
        elif "HABANA_VISIBLE_MODULES" not in environment and len(modules) < 8:
            assert index == 0, "As HABANA_VISIBLE_MODULES is not provided, the only supported device idx is 0."
        else:
            environment["HLS_MODULE_ID"] = listed[index]

    def acquire(tensor=None, target=None):
        if device.module is None:
            wanted = [each for each in modules if environment.get("HLS_MODULE_ID", str(each)) == str(each)]
            device.module = next((each for each in reversed(wanted) if take(folder / f"module-{each}")), None)
        if device.module is None:
            raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")
        return tensor

    device.device_count, device.set_device = lambda: len(modules), set_device
    device.is_initialized, device.synchronize = lambda: device.module is not None, lambda: acquire()
    device.get_device_properties = lambda index: acquire() or _PROPERTIES
    device.get_device_name = lambda index: acquire() or "GAUDI2"
    on_transfer("hpu", acquire)
