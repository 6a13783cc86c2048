"""Lock files → the download store."""
