"""The real NVML bindings against the stand-in library."""

import itertools

import pytest

from harness import needs
from standins import nvidia


@pytest.fixture
def physical(project, machine):
    """The driver's view alone. Hiding torch saves its import."""

    def show(gpus, **options):
        machine.nvml(gpus, **options)
        machine.without_torch()
        run = project.on(machine).hwmatrix("show", "--json", HWMATRIX_PROBE_TIMEOUT="5")
        assert run.status == 0, run
        return run.json

    return show


def links_of(inventory, kind="nvlink"):
    return {tuple(link["cards"]): link["count"] for link in inventory["links"] if link["kind"] == kind}


def test_bridged_pairs_need_not_be_neighbours(physical):
    inventory = physical(nvidia.bridged_pairs())
    assert links_of(inventory) == {(0, 2): 4, (1, 3): 4}
    assert list(links_of(inventory, "pcie")) == [(0, 1), (0, 3), (1, 2), (2, 3)]
    assert inventory["backends"]["cuda"]["reason"] == "4 NVIDIA GPUs are present, but torch is not installed"
    assert inventory["backends"]["cpu"]["status"] == "available"
    assert inventory["versions"]["driver"] == "580.65.06"
    assert inventory["versions"]["driver_cuda"] == "13.0"


def test_a_cube_mesh_keeps_its_link_counts_and_pcie_paths(physical):
    inventory = physical(nvidia.cube_mesh())
    assert {pair: count for pair, count in links_of(inventory).items() if 0 in pair} == {
        (0, 1): 1,
        (0, 2): 1,
        (0, 3): 2,
        (0, 4): 2,
    }
    assert {link["path"] for link in inventory["links"] if link["kind"] == "pcie"} == {"SYS"}


@pytest.mark.parametrize("switch", [nvidia.SWITCH, nvidia.HIDDEN_SWITCH])
def test_a_switch_links_every_pair(physical, switch):
    inventory = physical(nvidia.switched(4, switch))
    assert links_of(inventory) == dict.fromkeys(itertools.combinations(range(4), 2), 18)
    assert {card["fabric"] for card in inventory["cards"]} == {"ready"}


def test_ports_may_have_gaps_and_may_end_outside_the_container(physical):
    gpus = nvidia.pcie(3)
    gpus[0].ports, gpus[1].ports, gpus[2].ports = [1, None, 1], [None, 0, 0], [7, 7]
    assert links_of(physical(gpus)) == {(0, 1): 2}


def test_links_that_are_up_without_peer_access_are_broken(physical):
    (link,) = physical(nvidia.switched(2), peer_status=5)["links"]
    assert link["kind"] == "nvlink-broken"
    assert "peer access over them is off" in link["problem"]


def test_a_fabric_that_is_not_ready_breaks_its_links(physical):
    gpus = nvidia.switched(2)
    gpus[1].answers["Fabric"] = (0, 2)
    assert physical(gpus)["links"][0]["problem"] == "the switch fabric is not ready (in progress)"


def test_mig_switches_nvlink_off(physical):
    gpus = nvidia.switched(2)
    gpus[0].answers["MigMode"] = (0, 1)
    inventory = physical(gpus)
    assert [card["mig"] for card in inventory["cards"]] == [True, False]
    assert links_of(inventory) == {}


def test_a_lost_card_stays_listed(physical):
    gpus = nvidia.pcie(3)
    gpus[1].lost = True
    cards = physical(gpus)["cards"]
    assert [card["problem"] for card in cards] == [None, "NVML says: GPU is lost", None]
    assert cards[1]["pci_address"] == gpus[1].address


def test_facts_that_can_not_be_read_are_unknown(physical):
    gpus = nvidia.direct(2, {(0, 1): 4})
    gpus[0].answers |= {"Memory": (999, ""), "NvLinkState": (999, "")}
    gpus[0].ports = []
    inventory = physical(gpus)
    assert inventory["cards"][0]["memory_bytes"] is None
    assert inventory["links"][0]["kind"] == "unknown"


@pytest.mark.parametrize(
    ("init", "state"),
    [(9, "no-driver"), (18, "mismatch"), (999, "failed"), (nvidia.CRASH, "failed"), (nvidia.HANG, "failed")],
)
def test_when_nvml_does_not_start_the_bus_still_shows_the_cards(physical, init, state):
    inventory = physical(nvidia.pcie(2), init=init)
    assert inventory["sources"]["nvml"]["state"] == state
    assert [card["source"] for card in inventory["cards"]] == ["pci", "pci"]


def test_other_hardware_of_the_same_vendors_is_no_card(project, machine):
    machine.pci(("10de", "22a3", "068000")).pci(("1ed5", "03ff", "040300")).pci(("1d0f", "ec20", "020000"))
    machine.pci(("8086", "46a6", "030000"), "0000:00:02.0").cards("neuron", 1).cards("tpu", 1)
    assert [
        card["vendor"] for card in project.on(machine.without_torch()).hwmatrix("show", "--json").json["cards"]
    ] == [
        "aws",
        "google",
    ]


@needs("torch")
def test_torch_and_nvml_are_joined_by_uuid(project, machine):
    gpus = nvidia.direct(3, {(0, 2): 2})
    gpus[1].name, gpus[1].arch = "Tesla T4", "7.5"
    project.on(machine.nvml(gpus).cuda([gpus[1], gpus[2], gpus[0]]))
    devices = project.hwmatrix("show", "--json").json["backends"]["cuda"]["devices"]
    assert [(device["card"], device["uuid"]) for device in devices] == [(at, gpus[at].uuid) for at in (1, 2, 0)]
    assert [device["dtypes"]["bfloat16"] for device in devices] == ["emulated", "native", "native"]
    matrix = [line.split() for line in project.hwmatrix("show").stdout.splitlines()]
    assert ["0", "X", "PHB", "NV2"] in matrix


@needs("torch")
def test_a_pynvml_that_warns_on_import_has_no_effect(project, machine):
    machine.nvml(nvidia.pcie(1))
    customize = machine.site / "sitecustomize.py"
    customize.write_text(
        (customize.read_text() if customize.exists() else "") + "import sys, warnings\n"
        "class Redirector:\n"
        "    def find_spec(self, name, path=None, target=None):\n"
        "        if name == 'pynvml': warnings.warn('The pynvml package is deprecated', FutureWarning)\n"
        "sys.meta_path.insert(0, Redirector())\n"
    )
    project.on(machine).write("test_it.py", "import pytest\n@pytest.mark.requires_backend('cuda')\ndef test_it(): ...")
    run = project.pytest("-W", "error", PYTHONWARNINGS="error")
    assert "1 NVIDIA GPU is present, but this torch is a CPU build" in run.cases["test_it"].message, run
