import pytest

from kiln.errors import InputError
from kiln.launch.platforms import Cluster, read_cluster

SCNET = {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "worker-0", "MASTER_PORT": "23456"}
KUBEFLOW = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "job-0", "PET_MASTER_PORT": "29400"}
SLURM = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "1230042"}
SLURM |= {"SLURM_JOB_NODELIST": "rack[2,4]-gpu[03-05,07],big1"}
ON_SLURM = {"address": "rack2-gpu03", "port": 20042}


@pytest.mark.parametrize(
    ("environ", "cluster"),
    [
        ({}, Cluster()),
        (SCNET, Cluster(nodes=2, node=1, address="worker-0", port=23456)),
        (SCNET | {"WORLD_SIZE": "1", "RANK": "0"}, Cluster()),
        (
            KUBEFLOW | {"PET_NPROC_PER_NODE": "4", "WORLD_SIZE": "8", "RANK": "1"},
            Cluster(nodes=2, node=1, address="job-0", port=29400, processes=4),
        ),
        (KUBEFLOW | {"PET_NPROC_PER_NODE": "auto"}, Cluster(nodes=2, node=1, address="job-0", port=29400)),
        (SLURM, Cluster(nodes=2, node=1, **ON_SLURM)),
        (
            SLURM | {"SLURM_NTASKS": "8", "SLURM_PROCID": "6", "SLURM_LOCALID": "2"},
            Cluster(nodes=8, node=6, processes=1, first_gpu=2, **ON_SLURM),
        ),
        (SLURM | {"SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}, Cluster()),
        (SLURM | {"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": "0"}, Cluster(nodes=2, node=1, **ON_SLURM)),
    ],
)
def test_each_platforms_meaning(environ, cluster):
    assert read_cluster(environ) == cluster


@pytest.mark.parametrize(
    ("change", "said"),
    [({"MASTER_ADDR": ""}, "MASTER_ADDR is not set"), ({"RANK": "2"}, "node 2 of 2"), ({"WORLD_SIZE": "two"}, "'two'")],
)
def test_variables_that_make_no_job_are_refused(change, said):
    with pytest.raises(InputError, match=said):
        read_cluster(SCNET | change)
