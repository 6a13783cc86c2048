"""Files in the shapes that private keys have. Their contents are no keys."""

import base64

KEY_LINES = [base64.b64encode(bytes(range(first, first + 48))).decode() for first in (1, 100, 200)]


def _armored(kind, header=""):
    return "\n".join([f"-----BEGIN {kind}-----{header}", *KEY_LINES, f"-----END {kind}-----", ""])


PRIVATE_KEYS = {
    "plain": _armored("PRIVATE KEY"),
    "openssh": _armored("OPENSSH PRIVATE KEY"),
    "encrypted": _armored("RSA PRIVATE KEY", "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00FF\n"),
    "pgp": _armored("PGP PRIVATE KEY BLOCK", "\n"),
}
