"""The run folder: opening, resuming and deleting it. The names of its files are in `kiln.run_files`."""
