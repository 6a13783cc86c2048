"""`python -m tests.support.conda_tools PREFIX NAME…` installs programs that Debian lacks, from conda-forge."""

import os
import sys
from pathlib import Path

from torchkiln.clients import conda
from torchkiln.clients.store import Store
from torchkiln.matrix.project import Project, host_platform

if __name__ == "__main__":
    channel = Project.find().mirrors([os.environ.get("TORCHKILN_MIRROR", "")]).addresses("conda")[0]
    conda.install(conda.solve(sys.argv[2:], host_platform(), channel, Store()), Path(sys.argv[1]).resolve(), Store())
