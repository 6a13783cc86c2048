"""`kiln eval`: scores a run, one of its checkpoints or a published model on a dataset."""
