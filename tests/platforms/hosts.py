"""Two hosts in namespaces of their own, with a shared /home and an ordinary user. They reach only each other."""

import os
import shlex
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.faults.runs import children_of, wait_until
from tests.support.commands import CHECKOUT, call

TOOLS, SLURM = CHECKOUT / ".venv/platforms", CHECKOUT / ".venv/slurm"
ADDRESSES = {"node1": "10.0.0.1", "node2": "10.0.0.2"}
USER, UID = "alice", 4242
_PATH = f"/usr/sbin:/usr/bin:/sbin:/bin:{TOOLS}/bin"


@dataclass(frozen=True)
class Host:
    pid: int
    folder: Path
    """Holds the hosts' /home, and what they add to /etc."""

    @property
    def home(self):
        """The user's, as this machine sees it."""
        return self.folder / "home" / USER

    @property
    def network(self):
        """Starts a command in its network, with this machine's files."""
        return ["nsenter", f"--target={self.pid}", "--net"]

    def command(self, script, *, as_root=False):
        user = [] if as_root else ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
        name, home = ("root", "/tmp") if as_root else (USER, f"/home/{USER}")
        variables = [f"PATH={_PATH}", f"HOME={home}", f"USER={name}", "SHELL=/bin/bash"]
        inside = [*self.network, "--mount", "--uts", "--pid", *user, "env", "--ignore-environment", "--default-signal"]
        return [*inside, f"--chdir={home}", *variables, "bash", "-c", script]

    def own(self, path):
        """Gives the user files that a test has written."""
        call("chown", "--recursive", f"{UID}:{UID}", path).ok()

    def run(self, script, *, as_root=False, **options):
        return call(*self.command(script, as_root=as_root), **options)


@contextmanager
def hosts(folder, etc):
    """Yields both. They share a PID namespace, so that all their processes end with its first.

    `etc` maps the names of more files in /etc to their text.
    """
    (folder / "etc").mkdir()
    (folder / "home" / USER).mkdir(parents=True)
    os.chown(folder / "home" / USER, UID, UID)
    for name, text in {
        "hosts": "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items()),
        "passwd": f"root:x:0:0::/tmp:/bin/bash\n{USER}:x:{UID}:{UID}::/home/{USER}:/bin/bash\n",
        "group": f"root:x:0:\ntty:x:5:\n{USER}:x:{UID}:\n",
        "nsswitch.conf": "hosts: files\npasswd: files\ngroup: files\n",
        "resolv.conf": "nameserver 127.0.0.1\n",
        **etc,
    }.items():
        (folder / "etc" / name).parent.mkdir(exist_ok=True)
        (folder / "etc" / name).write_text(text)
    second = shlex.join(["unshare", "--net", "--uts", "--mount", "sh", "-ec", _boot("node2", folder)])
    command = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-ec"]
    first = subprocess.Popen(
        [*command, f"{second} & until [ -e {folder}/node2 ]; do sleep 0.1; done; {_boot('node1', folder)}"]
    )
    try:
        wait_until(lambda: first.poll() is not None or (folder / "node1").exists(), "the hosts")
        assert first.poll() is None
        (pid,) = children_of(first.pid)
        other = next(child for child in children_of(pid) if _network_of(child) != _network_of(pid))
        both = Host(pid, folder), Host(other, folder)
        call(*both[0].network, "ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", other).ok()
        for host, address in zip(both, ADDRESSES.values(), strict=True):
            host.run(f"ip address add {address}/24 dev eth0 && ip link set eth0 up", as_root=True).ok()
        yield both
    finally:
        first.kill()
        first.wait()


def _network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


def _boot(name, folder):
    fuse = Path("/dev/fuse").stat().st_rdev
    own = folder / f"{name}-disk"
    (own / "tmp").mkdir(parents=True)
    (own / "tmp").chmod(0o1777)
    # A machine without udev leaves /dev/fuse to root. These hosts get their own, with udev's usual mode.
    return f"""
        hostname {name}; ip link set lo up
        for private in /run /dev/shm; do mount -t tmpfs none $private; done; chmod 755 /run
        mknod -m 666 /run/fuse c {os.major(fuse)} {os.minor(fuse)}; mount --bind /run/fuse /dev/fuse
        mkdir /run/tools /run/test; mount --bind {TOOLS} /run/tools; mount --bind {folder} /run/test
        mount -t overlay -o lowerdir={folder}/etc:/etc none /etc
        mount -t overlay -o lowerdir={SLURM}/usr:/usr none /usr
        mount -t tmpfs -o mode=755 none /{TOOLS.parts[1]}
        mount --bind /run/test/home /home; mount --bind /run/test/{own.name}/tmp /tmp
        mkdir -p {TOOLS}; mount --bind /run/tools {TOOLS}
        touch /run/test/{name}; exec bash -c 'sleep infinity & wait'
    """
