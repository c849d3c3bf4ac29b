import socket
from queue import SimpleQueue

import pytest

from elm.parallel.link import Kind, Link, admit_followers


@pytest.fixture
def pairs():
    made = [socket.socketpair() for _ in range(2)]
    yield made
    for pair in made:
        for end in pair:
            end.close()


def started(peers, silence_seconds=30, **callbacks):
    causes = SimpleQueue()
    link = Link(peers, silence_seconds, causes.put, **callbacks)
    link.start()
    return link, causes


def test_an_idle_link_outlasts_the_timeout_and_a_silent_peer_does_not(pairs):
    (near, far), (to_frozen, _) = pairs
    (leader, _), (follower, _) = started({1: near}, 1.5), started({0: far}, 1.5)
    assert started({1: to_frozen}, 2)[1].get(timeout=10) == "Process 1 has been silent for 2 seconds."
    leader.send(Kind.ORDER, b"x" * 10**6)
    leader.end()
    assert [follower.inbox.get(timeout=10) for _ in range(2)] == [(Kind.ORDER, b"x" * 10**6), (Kind.END, b"")]
    assert not (leader.is_failing or follower.is_failing)


def test_the_other_followers_learn_which_one_died(pairs):
    (first, alive), (second, dead) = pairs
    (_, at_leader), (_, at_follower) = started({1: first, 2: second}), started({0: alive})
    dead.close()
    assert at_leader.get(timeout=10) == at_follower.get(timeout=10) == "Process 2 has died."


def test_only_a_connection_with_the_token_is_admitted():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address) as stray, socket.create_connection(address) as follower:
            stray.sendall(b"wrong\0\0\0\2")
            follower.sendall(b"token\0\0\0\1")
            peers = admit_followers(listener, b"token", 1, 10)
            assert list(peers) == [1]
            with peers[1] as peer:
                assert peer.getpeername() == follower.getsockname()
