"""S3-compatible object storage. Imports no torch, and s3fs only when it is used."""
