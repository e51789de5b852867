"""Stand-ins for what vendors provide: NVML, sysfs, their Python packages, and a CUDA or ROCm build of torch."""
