"""Like most suites, this one has a way of its own to choose a device."""


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="comma-separated")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", metafunc.config.getoption("device").split(","))
