"""Supervisors as threads, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kiln.errors import InputError, KilnError
from kiln.launch.platforms import Cluster
from kiln.launch.rank import Ending, Outcome
from kiln.launch.rendezvous import RendezvousClient, RendezvousServer, RestartHistory
from tests.faults.runs import free_port, wait_until


@pytest.fixture
def node():
    port = free_port()

    def made(number, nodes=3, peer_timeout=60, join_timeout=60):
        return (RendezvousClient if number else RendezvousServer)(
            Cluster(nodes=nodes, node=number, port=port), peer_timeout=peer_timeout, join_timeout=join_timeout
        )

    made.port = port
    return made


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def meet(*nodes, cause=""):
    return together(
        *[
            lambda node=node: node.wait_for_all(RestartHistory(cause=cause * (node is nodes[-1])), lambda: False)
            for node in nodes
        ]
    )


def test_all_start_together_past_a_stranger_and_the_true_cause_wins(node):
    nodes = [node(number) for number in range(3)]
    with socket.create_connection(("127.0.0.1", node.port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        starts = meet(*nodes, cause="it crashed")
    assert [(start.port, start.past.cause) for start in starts] == [(starts[0].port, "it crashed")] * 3
    assert starts[1].interface == "lo"
    own = [Outcome(Ending.LOST_PEER), Outcome(Ending.LOST_PEER), Outcome(Ending.FAILED, 2, "bad data", "fix it")]
    outcomes = together(*[lambda at=at: nodes[at].settle(own[at]) for at in range(3)])
    assert outcomes == [own[2]] * 3


def test_a_silent_node_is_noticed_and_may_come_back(node):
    server = node(0, nodes=2, peer_timeout=2)
    silent = node(1, nodes=2)
    meet(server, silent)
    wait_until(server.is_ending, "the silence to be noticed")
    assert server.settle(Outcome(Ending.LOST_PEER)).cause == "node 1 has been silent for 2 s."
    assert all(meet(server, node(1, nodes=2)))


def test_waiting_ends_and_names_who_is_missing(node):
    with pytest.raises(KilnError, match=r"waiting for node 1, 2 of 3"):
        node(0, join_timeout=0).wait_for_all(RestartHistory(), lambda: False)


def test_a_node_of_another_job_is_turned_away(node):
    server, client, over = node(0), node(1, nodes=2), []

    def join():
        with pytest.raises(InputError, match="job of 3 nodes"):
            try:
                client.wait_for_all(RestartHistory(), lambda: False)
            finally:
                over.append(True)

    assert together(lambda: server.wait_for_all(RestartHistory(), lambda: bool(over)), join) == [None, None]


def test_a_signal_is_heard_and_a_node_that_leaves_with_success_ends_nothing(node):
    server, first, second = nodes = [node(number) for number in range(3)]
    meet(*nodes)
    first.leave()
    second.announce(signal=15)
    wait_until(lambda: not server.is_ending() and server.heard("signal"), "the signal")
    assert (server.heard("signal"), server.is_ending()) == (15, False)
