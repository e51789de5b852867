"""The files that we write for users, and the process that writes a run's if pytest dies."""
