"""Debian's Slurm and MUNGE on the two hosts."""

import re
import secrets
import shlex
from dataclasses import dataclass
from pathlib import Path

from tests.faults.runs import PATIENCE, wait_until
from tests.platforms.hosts import Host

# Each node claims eight CPUs and one GPU. The GPU is a file, so that the guides' requests can be scheduled.
# A requeued job waits for its credential to expire, which takes two minutes by default.
FILES = {
    "slurm/slurm.conf": """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=/tmp/slurmctld
SlurmdSpoolDir=/tmp/slurmd
SlurmctldLogFile=/tmp/slurmctld.log
SlurmdLogFile=/tmp/slurmd.log
AuthInfo=cred_expire=10
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
GresTypes=gpu
NodeName=node[1-2] CPUs=8 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
""",
    "slurm/gres.conf": "Name=gpu File=/dev/null\n",
}


def start(hosts):
    """The daemons end with the hosts."""
    key = secrets.token_hex(32)
    munged = "munged --key-file=/run/key --log-file=/run/munged.log --seed-file=/run/seed"
    for host in hosts:
        host.run(f"mkdir /run/munge && umask 077 && cat >/run/key && {munged}", as_root=True, stdin=key).ok()
    hosts[0].run("mkdir /tmp/slurmctld && slurmctld", as_root=True).ok()
    for host in hosts:
        host.run("mkdir /tmp/slurmd && slurmd", as_root=True).ok()
    wait_until(lambda: hosts[0].run("sinfo --noheader --format=%T,%D").out.strip() == "idle,2", "Slurm", every=0.2)


@dataclass(frozen=True)
class Job:
    login: Host
    id: str
    folder: Path

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.login.run(f"scontrol show job {self.id}").ok().out)[1]

    def output(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def has_ended(self):
        return self.field("JobState") not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")

    def wait_until(self, condition, what):
        wait_until(lambda: condition() or self.has_ended(), what, every=0.3)
        assert condition(), f"it ended before {what}:\n{self.output()}"

    def ends_as(self, state):
        wait_until(self.has_ended, "its end", every=0.3)
        assert self.field("JobState") == state, self.output()
        assert "Traceback" not in self.output(), self.output()
        return self.output()


@dataclass(frozen=True)
class Workspace:
    """A folder in the user's home, on the login node."""

    login: Host
    folder: Path

    def run(self, script, **options):
        return self.login.run(f"cd {self.folder.name} && {script}", timeout=PATIENCE * 3, **options)

    def submit(self, script, options="", **variables):
        (self.folder / "job.sh").write_text(script)
        settings = shlex.join(f"{name}={value}" for name, value in variables.items())
        return Job(
            self.login, self.run(f"env {settings} sbatch --parsable {options} job.sh").ok().out.strip(), self.folder
        )
