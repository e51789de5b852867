"""A torch device type whose memory is host memory."""
