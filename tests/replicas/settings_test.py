"""Flags, addresses, credentials, and etcd as the arbiter."""

import contextlib
import shutil
import signal
import subprocess

import embedshard as es
import pytest
from cluster import PATIENCE, address_of, primary, reserve_port, until
from embedshard._programs import find
from jobs import IDS, ONES, counter, counts

PEERS = "--peers=127.0.0.1:1|127.0.0.1:2"


@pytest.fixture
def secrets(tmp_path):
    """One certificate that signs itself, for servers and clients, and a token for each party."""
    files = {name: tmp_path / name for name in ("cert", "key", "trainer", "peer")}
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=shard"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files["cert"]]
    subprocess.run([*command, "-keyout", files["key"]], check=True, capture_output=True)
    for party in ("trainer", "peer"):
        files[party].write_text(f"{party}-0123456789abcdef0123456789\n")
    return {name: str(path) for name, path in files.items()}


def need(program):
    if shutil.which(program) is None:
        pytest.skip(f"needs {program}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([PEERS, "--checkpoint_dir="], "needs an arbiter"),
        (["--replica_index=1"], "need --peers"),
        ([PEERS, "--replica_index=2"], "--replica_index is 2"),
        (["--peers=127.0.0.1:1"], "got 1 copies"),
        (["--peers=a:1|b:1|c:1|d:1"], "want 2 or 3"),
        (["--peers=a:1|a:1"], "each copy only once"),
        (["--peers=a:1|"], "--peers: got address"),
        (["--peers=a:1|b:1,c:1|d:1"], "of 2 shards"),
        ([PEERS, "--replica_count=3"], "want 3 (--replica_count)"),
        ([PEERS, "--arbiter=zookeeper://a:1"], "want etcd://"),
        ([PEERS, "--max_message_bytes=8MiB"], "at least 128MiB"),
        ([PEERS, "--failover_timeout=1ms"], "want 100ms"),
        ([PEERS, "--token_file={trainer}"], "needs --peer_token_file"),
        ([PEERS, "--token_file={trainer}", "--peer_token_file={trainer}"], "clients have too"),
        ([PEERS, "--tls_cert_file={cert}", "--tls_key_file={key}"], "--peer_tls_ca_file"),
    ],
)
def test_bad_flags_are_refused_with_their_cause(tmp_path, secrets, flags, cause):
    command = [find("embedshard-server"), "--listen=127.0.0.1:0", "--metrics_listen="]
    command += [f"--checkpoint_dir={tmp_path}", *(flag.format(**secrets) for flag in flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert result.returncode == 1
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"replicas": 4}, "want 1, 2 or 3"), ({"replicas": 2, "in_process": True}, "in_process")],
)
def test_a_local_fleet_refuses_a_bad_count(options, cause):
    with pytest.raises(es.InvalidArgumentError, match=cause):
        es.local_fleet(1, "cpu", **options)


def test_a_pattern_finds_every_copy_even_if_the_first_is_down(make, stack):
    cluster = make(2, 2)
    port = stack.enter_context(reserve_port()).getsockname()[1]
    pattern = f"127.1.{{i}}.1{{r}}:{port}"
    for shard, replica in cluster.names:
        listen = pattern.format(i=shard, r=replica)
        cluster.start((shard, replica), listen=listen, peers=pattern)
    fleet = cluster.connect(pattern)
    fleet.wait_until_replicated()
    counter(fleet, "t").update(IDS, -ONES)
    cluster.kill((0, 0))
    later = cluster.connect(pattern)
    assert later.addresses == fleet.addresses
    assert counts(counter(later, "t")) == {1}
    assert counts(counter(cluster.connect(fleet.addresses.replace("|", " | ")), "t")) == {1}


def test_copies_in_the_wrong_order_say_so(make):
    cluster = make(1, 3)
    cluster.start((0, 1), (0, 2))
    cluster.start((0, 0), peers="|".join(cluster.address((0, at)) for at in (0, 2, 1)))
    until(lambda: "in the order of --replica_index" in cluster.log((0, 0)))


def test_copies_use_tls_and_a_token_that_serves_for_nothing_else(make, secrets):
    need("grpcurl")
    cert, key = secrets["cert"], secrets["key"]
    tokens = {"token_file": secrets["trainer"], "peer_token_file": secrets["peer"]}
    cluster = make(tls_cert_file=cert, tls_key_file=key, tls_client_ca_file=cert, **tokens)
    cluster.start()
    fleet = cluster.connect(
        credentials=es.Credentials(
            tls_ca_file=cert, tls_cert_file=cert, tls_key_file=key, token_file=secrets["trainer"]
        )
    )
    fleet.wait_until_replicated()
    table = counter(fleet, "t")
    table.update(IDS, -ONES)

    def call(party, method):
        token = f"authorization: Bearer {party}-0123456789abcdef0123456789"
        command = ["grpcurl", "-cacert", cert, "-cert", cert, "-key", key, "-H", token]
        command += [cluster.address((0, 1)), f"embedshard.v1.{method}"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stderr

    assert "PermissionDenied" in call("trainer", "Replicas/Append")
    assert "PermissionDenied" in call("trainer", "Replicas/Gossip")
    assert "term has ended" in call("peer", "Replicas/Append")
    assert "PermissionDenied" in call("peer", "Shard/ListTables")
    assert "not its primary" in call("trainer", "Shard/ListTables")
    cluster.kill((0, 0))
    assert counts(table) == {1}


@pytest.fixture
def etcd(tmp_path, secrets):
    """A real one that wants clients' certificates. Returns its process and the servers' flags."""
    need("etcd")
    with reserve_port() as clients, reserve_port() as peers, reserve_port() as nobody:
        url, cert, key = f"https://{address_of(clients)}", secrets["cert"], secrets["key"]
        command = ["etcd", f"--data-dir={tmp_path}/etcd", "--client-cert-auth"]
        command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        command += [f"--listen-peer-urls=http://{address_of(peers)}"]
        command += [f"--initial-advertise-peer-urls=http://{address_of(peers)}"]
        command += [f"--initial-cluster=default=http://{address_of(peers)}"]
        command += [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}"]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        with process, contextlib.ExitStack() as stack:
            stack.callback(process.kill)
            flags = {"arbiter": f"etcd://{address_of(nobody)},{address_of(clients)}/mine"}
            flags |= {"arbiter_tls_ca_file": cert, "arbiter_tls_cert_file": cert}
            yield process, flags | {"arbiter_tls_key_file": key, "checkpoint_dir": ""}


def test_etcd_arbitrates_and_is_needed_only_for_a_change(start, train, etcd):
    process, flags = etcd
    cluster, fleet = start(2, 2, **flags)
    jobs = train(cluster.connect)
    for shard in (0, 1, 0):
        process.send_signal(signal.SIGSTOP)
        jobs.advance()
        lost = primary(fleet, shard)
        cluster.kill(lost)
        until(lambda: "arbiter fails" in fleet.copies()[lost[0]][1 - lost[1]].problem)  # noqa: B023
        process.send_signal(signal.SIGCONT)
        jobs.advance()
        cluster.start()
        fleet.wait_until_replicated()
    jobs.check(fleet)

    table = counter(fleet, "alone")
    cluster.kill((0, 0), (0, 1))
    cluster.start()
    with pytest.raises(es.Error, match="lost its rows"):
        counts(table)
