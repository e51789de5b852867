"""The collective smoke test: real ranks, checked values, bandwidth, and where a failure lies."""
