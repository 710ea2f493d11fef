"""The parts of step_targets.py in which the shard is reached over loopback TCP."""

import statistics
import subprocess
import tempfile

import embedshard as es
import feeds
import floors
from models import DlrmTrial, MortgageTrial
from packed_step import step_ms
from problem import scaled, tables_of
from targets import target
from workloads import WORKLOADS


def tcp_workloads(fleets, args):
    device, steps = args.device, {}
    kernels, transfers = (
        floors.kernels(device, args.workloads, args.scale),
        floors.transfers(device),
    )
    for name in args.workloads:
        autograd = floors.autograd_floor(device)
        workload = scaled(WORKLOADS[name], args.scale, args.scale)
        steps[name] = {
            "step": step_ms(fleets.tcp, workload, device, args.steps // 2),
            "ideal": kernels[name] + autograd + transfers[name],
            "kernels": kernels[name],
            "autograd_floor": autograd,
            "transfer_floor": transfers[name],
        }
    ratios = [one["step"] / one["ideal"] for one in steps.values()]
    return {
        "tcp_over_ideal": target(statistics.geometric_mean(ratios), at_most=1.3, **steps),
        "tcp_worst_over_ideal": target(max(ratios), at_most=1.7),
    }


def tcp_dlrm(fleets, args):
    trial = DlrmTrial(args)
    ways = {"dense": trial.dense(), "transfer_floor": floors.transfers(args.device)["dlrm-v2"]}
    with tables_of(fleets.tcp, trial.workload) as tables:
        ways["packed"] = trial(feeds.packed, tables)
        ways["deferred"] = trial(feeds.separate, tables, defer=True)
        for rows in ("exact", "stale"):
            ways[rows] = trial(feeds.packed, tables, prefetch=rows, pipelined=True)
    parts = ways["dense"], ways["transfer_floor"]
    return {
        "tcp_dlrm": ways,
        "tcp_dlrm_exact_over_sum": target(ways["exact"] / sum(parts), at_most=1.1),
        "tcp_dlrm_stale_over_larger": target(ways["stale"] / max(parts), at_most=1.2),
        "tcp_dlrm_deferred_over_packed": target(ways["deferred"] - ways["packed"], at_most=5),
    }


def self_signed(folder):
    """Returns a server's flags and a client's credentials, for a new certificate."""
    cert, key = f"{folder}/tls.crt", f"{folder}/tls.key"
    command = "openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=shard".split()  # noqa: SIM905
    subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
    flags = [f"--tls_cert_file={cert}", f"--tls_key_file={key}"]
    return flags, es.Credentials(tls_ca_file=cert, tls_server_name="shard")


def tls(fleets, args):
    step = scaled(WORKLOADS["dlrm-v2"], args.scale, args.scale), args.device, args.steps // 2
    with tempfile.TemporaryDirectory() as folder:
        flags, credentials = self_signed(folder)
        options = {"server_flags": flags, "credentials": credentials, "share_memory": False}
        with es.local_fleet(1, args.device, **options) as fleet:
            times = {"plain": step_ms(fleets.tcp, *step), "tls": step_ms(fleet, *step)}
    for name, given in (("transfer_floor", ()), ("encrypted_floor", ("--encrypt",))):
        times[name] = floors.transfers(args.device, *given)["dlrm-v2"]
    return {"tls_over_plain": target(times["tls"] / times["plain"], at_most=1.5, **times)}


def tcp_mortgage(fleets, args):
    trial = MortgageTrial(args)
    rates = {"pytorch": trial.pytorch()}
    with tables_of(fleets.tcp, trial.workload) as tables:
        rates["packed"] = trial(feeds.packed, tables)
        for rows in ("exact", "stale"):
            rates[rows] = trial(feeds.packed, tables, prefetch=rows, pipelined=True)
    ratio = max(rates["exact"], rates["stale"]) / rates["pytorch"]
    return {
        "tcp_mortgage_over_pytorch": target(ratio, at_least=2.0, million_examples_a_second=rates)
    }


PARTS = tcp_workloads, tcp_dlrm, tls, tcp_mortgage
