"""--sync: a run's copy in a bucket, from which another machine goes on. Imports no torch."""
