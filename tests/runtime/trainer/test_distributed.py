"""Which errors of torch.distributed are a lost peer. The messages are those of torch, NCCL and Gloo."""

import pytest
import torch.distributed as dist

from kiln.errors import KilnError, PeerLost
from kiln.trainer.distributed import _detecting_lost_peers


def from_nccl(kind, last):
    heading = "NCCL error in: NCCLUtils.cpp:77, an error (run with NCCL_DEBUG=INFO for details), NCCL version 2.27.5"
    hint = "It can be also caused by unexpected exit of a remote peer, or a socket."
    return dist.DistBackendError(f"{heading}\n{kind}: {hint}\nLast error:\n{last}")


def explained(error):
    with pytest.raises(KilnError) as raised, _detecting_lost_peers():
        raise error
    return raised.value


@pytest.mark.parametrize(
    ("kind", "last", "fix"),
    [
        ("ncclInvalidUsage", "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "own GPU"),
        (
            "ncclSystemError",
            "Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)",
            "--shm-size 8g",
        ),
        (
            "ncclUnhandledCudaError",
            "Cuda failure 217 'peer access is not supported between these two devices'",
            "CUMEM",
        ),
        ("ncclInternalError", "Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
        ("ncclSystemError", "Call to ibv_reg_mr failed with error Cannot allocate memory", "memlock"),
        ("ncclInvalidArgument", "", "NCCL_DEBUG=INFO"),
    ],
)
def test_a_fault_of_nccls_setup_is_not_retried_and_keeps_its_last_error(kind, last, fix):
    error = explained(from_nccl(kind, last))
    assert not isinstance(error, PeerLost)
    assert all(text in error.cause for text in (kind, last))
    assert fix in error.fix


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (from_nccl("ncclRemoteError", "NET/IB : Got completion from peer with error 12"), "error 12"),
        (from_nccl("ncclSystemError", "socketProgress: Connection closed by remote peer node1<4711>"), "node1"),
        (dist.DistStoreError("Timed out after 1801 seconds waiting for clients. 1/2 clients joined."), "silent"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:561] Connection closed by peer [10.0.0.1]:595. More"), "reached"),
    ],
)
def test_a_broken_or_silent_connection_is_a_lost_peer(error, words):
    assert isinstance(lost := explained(error), PeerLost)
    assert words in lost.cause


def test_an_interface_that_does_not_exist_is_not_a_lost_peer():
    with pytest.raises(KilnError, match=r"no-such-link.*\n.*GLOO_SOCKET_IFNAME") as raised, _detecting_lost_peers():
        dist.ProcessGroupGloo.create_device(interface="no-such-link")
    assert not isinstance(raised.value, PeerLost)


def test_a_wrong_call_keeps_its_own_error(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with pytest.raises(RuntimeError, match="LOCAL_RANK"), _detecting_lost_peers():
        dist.get_node_local_rank()
