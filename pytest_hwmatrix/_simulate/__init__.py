"""A torch device whose memory is host memory, for `--hw-simulate`."""
