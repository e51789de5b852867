"""NVIDIA machines, constructed from published wirings, as tables for the stand-in NVML."""

import dataclasses
import itertools

INVALID_ARGUMENT, NOT_SUPPORTED, LIBRARY_NOT_FOUND, GPU_IS_LOST = 2, 3, 12, 15
NO_PERMISSION, UNKNOWN_ERROR = 4, 999
EXCLUSIVE = (0, 3)
HANG, CRASH = -1, -2
SWITCH, HIDDEN_SWITCH = "switch", "hidden switch"


@dataclasses.dataclass
class Gpu:
    number: int
    name: str = "NVIDIA A100"
    arch: str = "8.0"
    memory: int = 80 * 10**9
    #: The far end of each port: a card's number, a kind of switch, or None for a port that is down.
    ports: list = dataclasses.field(default_factory=list)
    lost: bool = False
    #: Rows of the table that replace the healthy ones, as {query: (status, value)}.
    answers: dict = dataclasses.field(default_factory=dict)

    @property
    def uuid(self):
        return f"GPU-{self.number + 10:08x}-1111-2222-3333-444444444444"

    @property
    def address(self):
        return address_of(self.number)


def address_of(number):
    return f"0000:{0x1A + number:02x}:00.0"


def pcie(count, **facts):
    return [Gpu(number, **facts) for number in range(count)]


def direct(count, links, **facts):
    gpus = pcie(count, **facts)
    for (one, other), lanes in links.items():
        gpus[one].ports += [other] * lanes
        gpus[other].ports += [one] * lanes
    return gpus


def bridged_pairs():
    return direct(4, {(0, 2): 4, (1, 3): 4}, name="NVIDIA GeForce RTX 3090", arch="8.6", memory=24 * 10**9)


def cube_mesh():
    quad = {(0, 1): 1, (0, 2): 1, (0, 3): 2, (1, 2): 2, (1, 3): 1, (2, 3): 2}
    links = quad | {(one + 4, other + 4): lanes for (one, other), lanes in quad.items()}
    return direct(8, links | {(0, 4): 2, (1, 5): 2, (2, 6): 1, (3, 7): 1}, name="Tesla V100", arch="7.0")


def switched(count, kind=SWITCH):
    gpus = pcie(count, name="NVIDIA H100", arch="9.0")
    for gpu in gpus:
        gpu.ports, gpu.answers = [kind] * 18, {"Fabric": (0, 3)}
    return gpus


def are_linked(one, other):
    return other.number in one.ports or all({SWITCH, HIDDEN_SWITCH} & set(gpu.ports) for gpu in (one, other))


def nvml_table(gpus, *, init=0, driver="580.65.06", cuda=13000, peer_status=0):
    rows = [("Init", -1, 0, init, ""), ("Driver", -1, 0, 0, driver), ("CudaDriver", -1, 0, 0, cuda)]
    rows.append(("Count", -1, 0, 0, len(gpus)))
    for index, gpu in enumerate(gpus):
        facts = {"Name": gpu.name, "UUID": gpu.uuid, "PciInfo": gpu.address, "Memory": gpu.memory}
        facts |= {"Capability": gpu.arch, "ComputeMode": 0, "MaxPcieLinkGeneration": 4, "Handle": ""}
        facts |= {"CurrPcieLinkWidth": 16, "MaxPcieLinkWidth": 16, "EccErrors": 0}
        answers = {query: (GPU_IS_LOST if gpu.lost else 0, value) for query, value in facts.items()} | gpu.answers
        rows += [(query, index, int(query == "EccErrors"), *answer) for query, answer in answers.items()]
        rows += [("NvLinkState", index, port, INVALID_ARGUMENT, "") for port in range(18, 36)]
        for port, far_end in enumerate(gpu.ports):
            rows.append(("NvLinkState", index, port, 0, int(far_end is not None)))
            if far_end is not None:
                far = {SWITCH: "0000:05:00.0", HIDDEN_SWITCH: "ffffffff:ff:ff.0"}.get(far_end) or address_of(far_end)
                rows.append(("NvLinkRemotePciInfo", index, port, 0, far))
                kind = (NOT_SUPPORTED, "") if far_end == HIDDEN_SWITCH else (0, 2 * (far_end == SWITCH))
                rows.append(("NvLinkRemoteDeviceType", index, port, *kind))
    for (i, one), (j, other) in itertools.permutations(enumerate(gpus), 2):
        rows.append(("NvLinkP2PStatus", i, j, 0, peer_status if are_linked(one, other) else 5))
        rows += [("OtherP2PStatus", i, j, 0, 0), ("Ancestor", i, j, 0, 30 if i // 4 == j // 4 else 50)]
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)
