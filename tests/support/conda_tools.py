"""`python -m tests.support.conda_tools PREFIX NAME…` installs programs that Debian lacks, from conda-forge.

With no arguments, it downloads the locked cosign, which `torchkiln fetch` leaves to the first signature.
"""

import os
import sys
from pathlib import Path

from torchkiln.clients import conda
from torchkiln.clients.store import Store
from torchkiln.fetch import fetch_tool
from torchkiln.matrix.project import Project, host_platform

if __name__ == "__main__":
    project = Project.find()
    mirrors = project.mirrors([os.environ.get("TORCHKILN_MIRROR", "")])
    if sys.argv[1:]:
        records = conda.solve(sys.argv[2:], host_platform(), mirrors.addresses("conda")[0], Store())
        conda.install(records, Path(sys.argv[1]).resolve(), Store())
    else:
        fetch_tool("cosign", project, mirrors, Store())
