"""The names of the markers, fixtures and formats. Every pytest run in the environment imports this module."""

#: name: (form, meaning)
MARKERS = {
    "requires_backend": ('requires_backend("npu", "cuda")', "the backend is one of these"),
    "requires_accelerator": ("requires_accelerator", "the backend is not cpu"),
    "min_gpus": ("min_gpus(2)", "an accelerator with at least that many usable devices"),
    "max_gpus": ("max_gpus(1)", "at most that many accelerator devices"),
    "requires_nvlink": ("requires_nvlink(count=2)", "a group of GPUs with NVLink between every pair"),
    "requires_p2p": ("requires_p2p(count=2)", "a group of devices with peer access between every pair"),
    "min_gpu_memory": ('min_gpu_memory("24GB")', "each of the test's devices has that much memory in total"),
    "requires_arch": ('requires_arch(cuda=">=8.0", rocm="gfx94*")', "one of these backends and architectures"),
    "requires_dtype": ('requires_dtype("bfloat16", native=False)', "the device computes in that dtype"),
    "requires_versions": (
        'requires_versions(torch=">=2.6", cuda=">=12.4", nccl=">=2.20", driver=">=550")',
        "each named version is known and matches",
    ),
    "requires_package": ('requires_package("flash-attn>=2.5", "triton")', "each package is installed, and imports"),
    "skip_backend": ('skip_backend("mps", reason="...")', "skip on these backends"),
    "xfail_backend": ('xfail_backend("mps", reason="...", strict=False, raises=None)', "xfail on these backends"),
    "hw_dtypes": ('hw_dtypes("float32", "bfloat16")', "parametrize the hw_dtype fixture"),
    "hw_distributed": (
        "hw_distributed(world_size=2, timeout=120, fresh=False, init_group=True, collective=None, "
        "check_collectives=True)",
        'run on that many ranks; world_size may be a list, or "all"',
    ),
    "hw_isolated": ("hw_isolated(timeout=120)", "run in a process of its own"),
    "hw_exclusive": ("hw_exclusive", "nothing else runs on the test's devices meanwhile"),
}
#: These decide which cases a test has, so on a single `pytest.param` they can stand for only one.
MATRIX_MARKERS = frozenset({"hw_distributed", "hw_dtypes"})
#: A test that uses one of these gets a case per backend.
MATRIX_FIXTURES = frozenset({"hw_device", "hw_devices", "hw_dtype", "hw_accelerate"})
#: A test that uses one of these needs a backend.
PLACED_FIXTURES = MATRIX_FIXTURES | {"hw_expected", "hw_rank"}
REPORT_FORMATS = (".json", ".md", ".html")
