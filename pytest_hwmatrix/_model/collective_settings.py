"""The variables that steer collectives. A closed list, because reports must never carry a secret."""

from collections.abc import Mapping

NAMES = (
    *("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "NCCL_NVLS_ENABLE"),
    *("NCCL_IGNORE_DISABLED_P2P", "NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_NET", "NCCL_ALGO"),
    *("NCCL_PROTO", "NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"),
    *("TORCH_NCCL_BLOCKING_WAIT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
)


def collective_settings(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in NAMES if name in environment}
