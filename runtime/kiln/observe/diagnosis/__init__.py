"""What is amiss with a running run, in words. Each diagnosis is a function of readings, and does no I/O."""
