"""Running a test on ranks, our own or torchrun's, and replaying their result."""
