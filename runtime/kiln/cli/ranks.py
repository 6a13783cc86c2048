"""How many ranks this start of the command runs."""

from kiln.launch.platforms import Cluster
from kiln.launch.rank import cards_for, require_card_for_each
from kiln.settings import Settings
from kiln.system.machine import Machine


def processes_for(cluster: Cluster, machine: Machine, settings: Settings) -> int:
    processes = settings.processes or cluster.processes or max(1, cards_for(machine, settings.device))
    require_card_for_each(machine, settings.device, processes)
    return processes
