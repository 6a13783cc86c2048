"""A small signed Debian archive."""

import hashlib
import shutil
from email.utils import formatdate

from tests.support.commands import call


class Archive:
    """`root/debian` and `root/security`, signed with a key of its own."""

    def __init__(self, root, suite="bookworm"):
        self.root, self.suite = root, suite
        self.gpg = ["gpg", "--homedir", root / "gnupg", "--batch", "--yes", "--passphrase", "", "--quiet"]
        (root / "gnupg").mkdir(mode=0o700, parents=True)
        call(*self.gpg, "--quick-generate-key", "archive@example.test", "ed25519", "sign").ok()
        self.key = root / "debian-test.gpg"
        call(*self.gpg, "--output", self.key, "--export").ok()

    def close(self):
        call("gpgconf", "--homedir", self.root / "gnupg", "--kill", "all")

    def offer_only(self, name, version):
        """As real archives do, it drops the version before."""
        work, pool = self.root / "package", self.root / "debian/pool/main"
        for folder in (work, pool):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in (work / "DEBIAN", work / "usr/share" / name, pool):
            folder.mkdir(parents=True)
        control = f"Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: tests\nDescription: test\n"
        (work / "DEBIAN/control").write_text(control)
        (work / "usr/share" / name / "version").write_text(version)
        deb = pool / f"{name}_{version}_all.deb"
        call("dpkg-deb", "--root-owner-group", "--build", work, deb).ok()
        sha256 = hashlib.sha256(deb.read_bytes()).hexdigest()
        listing = f"{control}Filename: pool/main/{deb.name}\nSize: {deb.stat().st_size}\nSHA256: {sha256}\n\n"
        self._release("debian", self.suite, listing)
        self._release("debian", f"{self.suite}-updates", "")
        self._release("security", f"{self.suite}-security", "")

    def _release(self, top, suite, listing):
        folder = self.root / top / "dists" / suite
        lines = [f"Suite: {suite}", f"Date: {formatdate(usegmt=True)}", "Architectures: amd64 arm64", "SHA256:"]
        for architecture in ("amd64", "arm64"):
            name = f"main/binary-{architecture}/Packages"
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(listing)
            lines.append(f" {hashlib.sha256(listing.encode()).hexdigest()} {len(listing)} {name}")
        (folder / "Release").write_text("\n".join(lines) + "\n")
        call(*self.gpg, "--output", folder / "InRelease", "--clearsign", folder / "Release").ok()
