"""How many ranks to start on this node."""

from kiln.launch.platforms import Cluster
from kiln.launch.rank import gpus_for, require_gpu_per_rank
from kiln.settings import Settings
from kiln.system.machine import Machine


def processes_for(cluster: Cluster, machine: Machine, settings: Settings) -> int:
    processes = settings.processes or cluster.processes or max(1, gpus_for(machine, settings.device))
    require_gpu_per_rank(machine, settings.device, processes)
    return processes
