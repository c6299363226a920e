"""What the ranks' meeting asks of a real TCPStore. The ranks are objects in one process."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ranks import alone, failure_of, record_warnings, until
from syncbn_torch._groups import store as stores
from syncbn_torch._groups.placement import make_plans
from syncbn_torch._groups.rendezvous import Attempt, make_offer
from syncbn_torch._groups.store import StoreGroup
from syncbn_torch._groups.timeout import Stopwatch


class Counted:
    """Counts the calls of a store, and passes for one of its class."""

    def __init__(self, store):
        self.store, self.calls = store, 0

    @property
    def __class__(self):
        return type(self.store)

    def __getattr__(self, name):
        self.calls += callable(getattr(self.store, name))
        return getattr(self.store, name)


def serve():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def make_ranks(server, size, timeout=600):
    return [StoreGroup(Counted(server), "job", rank, size, timeout) for rank in range(size)]


@pytest.mark.parametrize("size", [8, 1500, pytest.param(16384, marks=pytest.mark.long)])
@alone
def test_each_rank_makes_a_few_requests_even_if_rank_0_comes_last(size):
    server, started = serve(), time.monotonic()
    ranks, own = make_ranks(server, size), make_offer(server, 10)
    offers = [
        {**own, "private": {**own["private"], "daemon": f"node {rank // 8}"}}
        for rank in range(size)
    ]
    for rank in ranks[1:]:
        rank.send_offer(offers[rank.rank])
    ranks[0].open_round()
    for rank in ranks:
        assert rank.rank == 0 or rank.receive_plan(Stopwatch(), "") is None
        rank.send_offer(offers[rank.rank])
    assert ranks[0].send_plans(lambda offers: make_plans(offers, by_host=False))
    for rank in ranks:
        plan = rank.receive_plan(Stopwatch(), "")
        attempt, first = Attempt(rank, "private", plan), plan["private"]["local_leader"]
        assert (plan["private"]["rank"], first) == (rank.rank, rank.rank // 8 * 8)
        assert attempt.share("daemon", first, lambda first=first: f"@{first}") == f"@{first}"
        assert attempt.share("id", 0, lambda: "the id") == "the id"
    calls = [rank.store.calls for rank in ranks]
    print(f"{size} ranks met in {time.monotonic() - started:.1f} s, with {sum(calls)} calls")
    assert max(calls[1:]) <= 16
    assert calls[0] <= 16 + 3 * (size // 1024)


@alone
def test_a_long_wait_costs_no_requests_and_one_rank_warns():
    stores._BLOCK_AFTER, stores._WARN_AFTER = 0.02, 0.3
    ranks, warnings = make_ranks(serve(), 12), record_warnings()

    def agree(rank):
        return rank.agree(rank.rank, lambda offers: [2 * offer for offer in offers], "the layer")

    with ThreadPoolExecutor(len(ranks)) as threads:
        plans = threads.map(agree, ranks[1:])
        until(lambda: warnings and all(rank._has_warned for rank in ranks[1:]))
        time.sleep(0.2)
        before = [rank.store.calls for rank in ranks]
        time.sleep(1)
        assert [rank.store.calls for rank in ranks] == before
        assert [agree(ranks[0]), *plans] == list(range(0, 24, 2))
    assert ["0.3 s for rank 0 to reach the layer" in line for line in warnings] == [True]


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
@alone
def test_a_blocked_wait_can_be_ended(ending):
    stores._BLOCK_AFTER = 0
    rank = make_ranks(serve(), 2, 0.3 if ending == "timeout" else 600)[1]
    if ending == "timeout":
        failure_of(lambda: rank.agree(1, list, "the layer"), "TIMEOUT", "0.3 s for rank 0 to")
    else:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            rank.agree(1, list, "the layer")
    assert "syncbn-rendezvous" not in [thread.name for thread in threading.enumerate()]


@alone
def test_a_stopwatch_leaves_out_a_suspension():
    started, stopwatch, own = time.monotonic(), Stopwatch(), os.getpid()
    if os.fork() == 0:
        with contextlib.suppress(OSError):
            os.kill(own, signal.SIGSTOP)
            time.sleep(2)
            os.kill(own, signal.SIGCONT)
        os._exit(0)
    stopwatch.sleep(0.5)
    os.wait()
    assert time.monotonic() - started - stopwatch.read() > 1.5
