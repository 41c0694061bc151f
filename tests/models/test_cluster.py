"""A real Ray cluster of two worker nodes, on loopback."""

import json
import secrets
import socket
import sqlite3
import tempfile
from contextlib import closing

import pytest

import spurious as sp
from spurious.inference.session import Session
from spurious.models import registry
from testing.samples import TOY, get_findings, make_questions, make_sources, write_source_flags

pytestmark = pytest.mark.slow

ray = pytest.importorskip("ray")


@pytest.fixture
def cluster(monkeypatch):
    from ray._private import node, ray_constants
    from ray.cluster_utils import Cluster

    # Even with usage statistics and the dashboard off, this process asks cloud metadata addresses where it is.
    monkeypatch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)  # Otherwise Ray looks for an outward address.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:  # A socket's path must be short.
        for name, value in {
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": directory,
            "HF_HUB_OFFLINE": "1",
        }.items():
            monkeypatch.setenv(name, value)
        node_options = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "include_log_monitor": False}
        health_checks = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 500,
            "enable_metrics_collection": False,
        }
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, no_monitor=True, _system_config=health_checks, **node_options)
            for _ in range(2):
                cluster.add_node(num_cpus=1, **node_options)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def read_attempts(directory):
    with closing(sqlite3.connect(f"{directory}/run.sqlite")) as database:
        return database.execute("SELECT outcome, transcript, cells FROM attempts").fetchall()


def test_two_workers_with_one_killed_give_the_result_of_one_process(cluster, tiny_checkpoint, monkeypatch, capsys):
    spec, screened_sources = tiny_checkpoint(), make_sources(count=10)
    alone = sp.screen(spec, screened_sources, questions=make_questions(8), out="alone")
    fill, save, digests_at_kill = Session._fetch_verified, Session._save_responses, []

    def fill_once_both_are_up(session, wanted):
        for worker in session.model._workers._workers * (not digests_at_kill):
            worker.loaded.result(timeout=120)
        fill(session, wanted)

    def save_and_kill(session, *cells):
        save(session, *cells)
        if session.new_call_count >= 6 * 8 and not digests_at_kill:
            digests_at_kill.extend(worker.cached_digest for worker in session.model._workers._workers)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)

    monkeypatch.setattr(Session, "_fetch_verified", fill_once_both_are_up)
    monkeypatch.setattr(Session, "_save_responses", save_and_kill)
    distributed = sp.screen(spec, screened_sources, questions=make_questions(8), out="distributed", ray=cluster.address)

    assert len(set(digests_at_kill) - {""}) == 2
    assert "passing" in {outcome for outcome, _, _ in read_attempts("distributed")}
    assert get_findings(distributed.result) == get_findings(alone.result) and distributed.detector == alone.detector
    assert not ray.is_initialized() and not capsys.readouterr().out


def test_a_dry_run_needs_no_cluster_and_a_wrong_address_is_named_at_once(cli, tiny_checkpoint, tmp_path):
    flags = [
        "screen",
        "--model",
        tiny_checkpoint(),
        "--questions",
        8,
        "--out",
        "run",
        *write_source_flags(tmp_path, make_sources()),
    ]
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        code, out, _ = cli(*flags, "--ray", address, "--dry-run", "--json")
        assert code == 0 and json.loads(out)["expected"]["calls"] >= 8 * 24
        for extra_flags, cause in [
            (["--ray", address], f"Cannot join the Ray cluster at {address}"),
            (["--ray", "nowhere"], "HOST:PORT"),
            (["--ray", address, "--device", "mps"], "cpu or cuda"),
            (["--ray", address, "--model", TOY], "hf/ models only"),
        ]:
            code, _, err = cli(*flags, *extra_flags)
            assert code == 2 and cause in err.splitlines()[-1]


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda name: name != "ray")
    with pytest.raises(sp.InputError, match=r"pip install '.*\[ray\]'"):
        sp.screen("hf/any", make_sources(), out="run", ray="127.0.0.1:1")
