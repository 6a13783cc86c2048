"""--sync: keeps a copy of a job in object storage, from which another machine can resume. Imports no torch."""
