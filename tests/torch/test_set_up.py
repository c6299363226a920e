"""Which daemon a job gets, and what it leaves behind."""

import json
import os
import signal
import subprocess
import time
import unittest.mock
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group

import syncbn_torch
from ranks import (
    DEVICE,
    barrier,
    failure_of,
    forking,
    has_ended,
    init,
    kill_daemon,
    on_ranks,
    record_warnings,
    run,
    syncbnctl,
    until,
)
from syncbn_torch import SyncBatchNorm
from syncbn_torch._compat import distributed
from syncbn_torch._groups import daemons

STORE = "tcp://10.77.0.1:29500"


def mean_of_ranks(rank, process_group=None):
    layer = SyncBatchNorm(1, momentum=1, process_group=process_group)
    layer(torch.full((2, 1), float(rank)))
    return layer.running_mean.item()


def own_daemon():
    socket = syncbn_torch.daemon_socket()
    return json.loads(syncbnctl("status", "--json", "--socket", socket).stdout)


def test_the_service_is_used_where_it_runs(start_daemon):
    service = start_daemon()

    def main(rank):
        assert mean_of_ranks(rank) == 0.5
        assert syncbn_torch.daemon_socket() == service

    run(2, main)


def test_a_service_that_refuses_the_job_gives_way_with_one_warning(start_daemon):
    start_daemon(config="[limits]\nconnections_per_user = 2\n")

    def main(rank):
        warnings = record_warnings()
        assert mean_of_ranks(rank) == mean_of_ranks(rank, "node") == 1
        assert syncbn_torch.daemon_socket().startswith("@")
        assert ["connections_per_user" in line for line in warnings] == [True] * (rank == 0)

    run(3, main)


@on_ranks(2)
def test_a_node_without_a_service_is_worth_no_warning(rank):
    warnings = record_warnings()
    assert (mean_of_ranks(rank), warnings) == (0.5, [])


def start_services(start_daemon, nodes, tmp_path, kinds):
    for key in ("key", "other"):
        syncbnctl("keygen", tmp_path / key)
    for node, kind in enumerate(kinds):
        cluster = f"[cluster]\nlisten = 10.77.0.{node + 1}:7461\nkey_file = {kind}\n"
        if kind == "same":
            cluster = "[cluster]\nlisten = 0.0.0.0:7461\nadvertise = ubuntu:7461\nkey_file = key\n"
        if kind != "missing":
            start_daemon(f"node-{node}", "" if kind == "alone" else cluster, nodes.prefix(node))

    def enter(rank):
        nodes.enter(rank % 2)
        daemons.SERVICE_SOCKET = str(tmp_path / f"node-{rank % 2}.sock")

    return enter


@pytest.mark.parametrize(
    ("kinds", "reason"),
    [
        ("key key", None),
        ("key missing", "node-1: cannot reach a daemon"),
        ("key alone", "has no [cluster]"),
        ("key other", "a different cluster key"),
        ("same same", "advertises ubuntu:7461, and so does that of rank 0"),
    ],
)
def test_nodes_use_their_services_only_if_all_fit(start_daemon, nodes, tmp_path, kinds, reason):
    def main(rank):
        warnings = record_warnings()
        assert mean_of_ranks(rank) == 1.5
        assert syncbn_torch.daemon_socket().startswith("@") == bool(reason)
        assert [reason in line for line in warnings] == [True] * bool(reason and rank == 0)

    enter = start_services(start_daemon, nodes, tmp_path, kinds.split())
    run(4, main, prepare=enter, store=STORE)


@pytest.mark.parametrize(("second", "complaint"), [("alone", r"no \[cluster\]"), ("other", "key")])
def test_named_sockets_that_do_not_fit_fail_all(start_daemon, nodes, tmp_path, second, complaint):
    def main(rank):
        os.environ["SYNCBN_SOCKET"] = daemons.SERVICE_SOCKET
        failure_of(lambda: mean_of_ranks(rank), "NETWORK", "node-1", complaint)
        barrier()

    enter = start_services(start_daemon, nodes, tmp_path, ["key", second])
    run(2, main, prepare=enter, store=STORE)


@pytest.mark.parametrize(("interface", "network"), [("eth1", "10.88.0"), (None, "10.77.0")])
def test_private_daemons_listen_only_where_the_job_does(nodes, interface, network):
    def main(rank):
        nodes.enter(rank)
        os.environ["GLOO_SOCKET_IFNAME"] = interface or "eth0"
        # As where a node's own name stands for loopback.
        init(rank, 2, STORE if rank else "tcp://localhost:29500")
        if not interface:
            del os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]
        assert mean_of_ranks(rank) == 0.5
        daemon = own_daemon()
        listening = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
        ours = [line.split()[3] for line in listening if "syncbnd" in line]
        assert ours == [daemon["cluster"]["listen"]]
        assert ours[0].startswith(f"{network}.{rank + 1}:")
        assert syncbnctl("status").stdout.count(f"pid {daemon['pid']},") == 1

        barrier()
        kill_daemon(daemon)
        assert mean_of_ranks(rank) == 0.5
        assert own_daemon()["cluster"]["listen"] == ours[0]
        assert syncbn_torch.summary(SyncBatchNorm(1)).endswith(", and UCX between nodes.")
        barrier()

    run(2, main, distributed=False)


def test_groups_by_node_open_no_port(nodes):
    def main(rank):
        assert mean_of_ranks(rank * rank, "node") == [2, 1, 2][rank]
        assert own_daemon()["cluster"] is None

    run(3, main, prepare=lambda rank: nodes.enter(rank % 2), store=STORE)


def test_the_pods_of_one_host_are_one_node(nodes):
    def main(rank):
        assert mean_of_ranks(rank, "node") == 0.5

    nodes.make_pods()
    run(2, main, prepare=nodes.enter, store=STORE)


def test_nothing_in_the_store_lets_a_reader_join(nodes, tmp_path):
    """A FileStore keeps every value that was ever written."""

    def main(rank):
        secrets, new_id, private_daemon = [], daemons.new_id, daemons.private_daemon
        daemons.new_id = lambda at: secrets.append(new_id(at)) or secrets[-1]
        daemons.private_daemon = lambda at, key: secrets.append(key) or private_daemon(at, key)
        assert mean_of_ranks(rank) == 0.5
        stored = (tmp_path / "store").read_bytes()
        assert (len(secrets), b"syncbn/world" in stored) == (2 - rank, True)
        assert not [secret for secret in secrets if secret[16:32].encode() in stored]
        barrier()

    run(2, main, prepare=nodes.enter, store=f"file://{tmp_path}/store")


@pytest.mark.parametrize("victims", ["nobody", "ranks", "everything"])
def test_a_private_daemon_leaves_nothing(tmp_path, victims):
    found = forking.SimpleQueue()
    (tmp_path / "temporary").mkdir()

    def main(rank):
        os.environ["TMPDIR"] = str(tmp_path / "temporary")
        os.chdir(tmp_path / "temporary")
        mean_of_ranks(rank)
        if rank == 0:
            daemon = own_daemon()
            keeper = int(Path(f"/proc/{daemon['pid']}/stat").read_text().split()[3])
            pids = [keeper, daemon["pid"], daemon["groups"][0]["worker_pid"]]
            found.put((daemon["socket"], pids))
        barrier()
        for pid in pids[:2] if rank == 0 and victims == "everything" else []:
            os.kill(pid, signal.SIGKILL)
        if victims != "nobody":
            os.kill(os.getpid(), signal.SIGKILL)

    def runs(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    run(2, main, statuses=[0 if victims == "nobody" else -signal.SIGKILL] * 2)
    socket, pids = found.get()
    until(lambda: has_ended(socket) and not any(map(runs, pids)))
    assert not list((tmp_path / "temporary").iterdir())


@on_ranks(2, distributed=False)
def test_a_new_process_group_is_not_misled_by_the_entries_of_the_last(rank, tmp_path):
    layer, sockets = SyncBatchNorm(1, momentum=None), set()
    notes = dist.FileStore(str(tmp_path / "notes"), 2)
    distributed.default_store = lambda: notes
    for attempt in range(3):
        init(rank, 2, f"file://{tmp_path}/store-{attempt}")
        if rank == attempt % 2:
            until(lambda attempt=attempt: notes.check([f"about to start {attempt}"]))
            time.sleep(0.1)
        notes.set(f"about to start {attempt}", "")
        layer(torch.tensor([[2.0 * rank]]))
        sockets.add(syncbn_torch.daemon_socket())
        dist.destroy_process_group()
    assert (len(sockets), layer.running_mean) == (3, 1)


@on_ranks(2)
def test_a_private_daemon_is_not_bound_to_the_cores_of_the_rank_that_starts_it(rank):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    mean_of_ranks(rank)
    assert os.sched_getaffinity(own_daemon()["groups"][0]["worker_pid"]) >= cores
    barrier()


@on_ranks(2)
def test_data_loader_workers_disturb_nothing(rank):
    mean_of_ranks(rank)
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=1, collate_fn=list, multiprocessing_context="fork"
    )
    for _ in loader:
        assert mean_of_ranks(rank) == 0.5
    assert mean_of_ranks(rank) == 0.5


@on_ranks(2)
def test_a_placeholder_for_a_store_is_refused(rank):
    """It is what the MPI backend has."""
    placeholder = dist.PrefixStore("default", dist.Store())
    with unittest.mock.patch.object(distributed, "default_store", return_value=placeholder):
        failure_of(lambda: mean_of_ranks(rank), "STATE", "the MPI backend has none")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_container_that_takes_its_daemon_along_is_named_soon(nodes, victim):
    def main(rank):
        mean_of_ranks(rank)
        barrier()
        if rank == victim:
            daemon = own_daemon()["pid"]
            keeper = int(Path(f"/proc/{daemon}/stat").read_text().split()[3])
            for pid in (keeper, daemon, os.getpid()):
                os.kill(pid, signal.SIGKILL)
        failure_of(lambda: mean_of_ranks(rank), "PEER", rf"^rank {victim} .*ended for good")

    statuses = [-signal.SIGKILL * (rank == victim) for rank in range(2)]
    run(2, main, prepare=nodes.enter, store=STORE, statuses=statuses)


@on_ranks(2)
def test_a_destroyed_groups_daemon_ends(rank):
    def footprint():
        return [len(list(Path(f"/proc/self/{kind}").iterdir())) for kind in ("fd", "task")]

    def trial():
        group = dist.new_group(backend="gloo")
        layer = SyncBatchNorm(1, process_group=group, device="cpu")
        layer(torch.ones(2, 1, device="cpu"))
        socket = syncbn_torch.daemon_socket()
        destroy_process_group(group)
        until(lambda: has_ended(socket))

    before = footprint()
    for _ in range(3):
        trial()
    until(lambda: all(now <= then for now, then in zip(footprint(), before)))
    assert mean_of_ranks(rank) == 0.5
    socket = syncbn_torch.daemon_socket()
    destroy_process_group()
    if DEVICE == "cpu":
        until(lambda: has_ended(socket))


@on_ranks(2, distributed=False)
def test_a_layer_does_not_keep_a_destroyed_groups_store_alive(rank, tmp_path):
    init(rank, 2, f"file://{tmp_path}/store")
    layer = SyncBatchNorm(1)
    layer(torch.ones(2, 1))
    barrier()
    # The last rank to let go of it removes it, unless two do so at once.
    until(lambda: rank == 0 or (tmp_path / "destroyed").exists())
    destroy_process_group()
    (tmp_path / "destroyed").touch()
    until(lambda: not (tmp_path / "store").exists())
