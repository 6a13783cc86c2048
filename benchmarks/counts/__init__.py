"""What a step asks of a GPU, counted on the emulator."""
