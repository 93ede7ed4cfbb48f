"""`check_guide`, and the faults that it finds."""
