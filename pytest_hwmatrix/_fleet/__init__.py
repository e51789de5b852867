"""Many runs together: the merge, the diff, the lists that people edit, and the pages."""
