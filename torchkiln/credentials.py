"""Which of a project's files hold credentials, and so stay out of an image and off a rented machine."""

import re

CREDENTIAL_PATH = re.compile(
    r"(^|/)(\.env(rc|\.(?!(example|sample|template|dist)$)[^/]*)?|[._]netrc|id_(rsa|ecdsa|ed25519)"
    r"|\.(git-credentials|pgpass|my\.cnf|pypirc|npmrc|s3cfg|ossutilconfig|aws|ssh|kube|gnupg|docker/config\.json))(/|$)"
)
"""Names that leave no doubt."""
_SUFFIXES = (".env", ".key", ".p12", ".pfx", ".ppk")
# In JSON the line ends are escaped, and a diff has a sign before each line. An encrypted key has a header first.
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[\s+-]*([\w+/]{40}|Proc-Type:|Version:|Comment:)")


def holds_credentials(name: str, content: bytes) -> bool:
    """Even a tracked .env often has real values in the working tree. A module cannot be left out."""
    if CREDENTIAL_PATH.search(name) or name.endswith(_SUFFIXES):
        return True
    return not name.endswith(".py") and bool(_PRIVATE_KEY.search(content))
