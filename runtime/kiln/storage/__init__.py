"""S3, and what speaks its protocol. Imports no torch, and s3fs only when it is used."""
