import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.platforms import slurm
from tests.platforms.hosts import hosts
from tests.runtime.training import write_images
from tests.support.fixtures import closed_world, daemon, small  # noqa: F401


@pytest.fixture(scope="session")
def root():
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("network namespaces need root")


@pytest.fixture(scope="module")
def cluster(root, tmp_path_factory):
    """Two Slurm nodes. The first is also the login node. The user's cache has ResNet-18, with random weights."""
    import safetensors.torch
    import timm

    from tests.docs.test_guides import cached

    folder = tmp_path_factory.mktemp("cluster")
    try:
        with hosts(folder, slurm.FILES) as nodes:
            slurm.start(nodes)
            snapshot = cached(nodes[0].home / ".cache/huggingface", timm.get_pretrained_cfg("resnet18").hf_hub_id)
            safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), snapshot / "model.safetensors")
            nodes[0].own(nodes[0].home)
            yield nodes
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # gigabytes, which pytest would keep


@pytest.fixture
def workspace(cluster):
    """Has the guides' dataset."""
    folder = Path(tempfile.mkdtemp(dir=cluster[0].home))
    write_images(folder / "pets", each=8)
    cluster[0].own(folder)
    yield slurm.Workspace(cluster[0], folder)
    cluster[0].run("scancel --me --signal=KILL --full; scancel --me")
