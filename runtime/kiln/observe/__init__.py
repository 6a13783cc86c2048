"""One stream of typed events, and the sinks that read it. Nothing here imports torch."""
