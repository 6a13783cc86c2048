"""Downloading the files that the locks name into the download store."""
