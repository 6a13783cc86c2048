"""--sync: keeps a copy of a run in object storage, from which another machine can resume. Imports no torch."""
