"""Checks the sizing model on links of a limited rate and with added delay.

Trainer and shards are in network namespaces of their own, joined by a veth pair that `tc` limits. A
relay adds the delay. The model is fitted to three runs with neither, and then predicts the others.
Times are in milliseconds. It needs iproute2 and user namespaces.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import time

import embedshard as es
import numpy as np
import sizing
from embedshard._programs import find
from problem import SETS, Problem, scaled, tables_of
from workloads import WORKLOADS

FAR_HOST = "10.9.0.2"
PORTS = {1: [7000], 2: [7001, 7002]}  # Of a fleet of one shard, and one of two.


def relay(port, delay):
    """Passes connections on to the far host. All bytes take `delay` seconds longer, each way."""

    async def carry(source, sink):
        queue = asyncio.Queue()

        async def deliver():
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                sink.write(item[1])

        delivering = asyncio.create_task(deliver())
        with contextlib.suppress(ConnectionError):
            while data := await source.read(1 << 20):
                queue.put_nowait((time.monotonic() + delay, data))
        queue.put_nowait((0, b""))
        await delivering
        sink.close()

    async def join(from_client, to_client):
        from_shard, to_shard = await asyncio.open_connection(FAR_HOST, port)
        await asyncio.gather(carry(from_client, to_shard), carry(from_shard, to_client))

    async def serve():
        await (await asyncio.start_server(join, "127.0.0.1", port)).serve_forever()

    asyncio.run(serve())


def beside(pid):
    """Returns what makes a command run in that process's network."""
    return [] if pid is None else ["nsenter", "--net", f"--target={pid}"]


def run(command, pid=None):
    subprocess.run([*beside(pid), *command.split()], check=True)


@contextlib.contextmanager
def shards_beyond_a_link(device):
    """Yields the process id of one of them."""
    pid = None
    with contextlib.ExitStack() as stack:
        for ports in PORTS.values():
            for index, port in enumerate(ports):
                command = [*(beside(pid) or ["unshare", "--net"]), find("embedshard-server")]
                command += [f"--listen=0.0.0.0:{port}", "--metrics_listen=", "--insecure"]
                command += [f"--shard_index={index}", f"--shard_count={len(ports)}"]
                shard = stack.enter_context(
                    subprocess.Popen(
                        [*command, f"--device={device}"],
                        stdout=subprocess.PIPE,
                        stderr=subprocess.DEVNULL,
                    )
                )
                stack.callback(shard.kill)
                shard.stdout.readline()
                pid = shard.pid
        run("ip link set lo up")
        run(f"ip link add name near type veth peer name far netns {pid}")
        for name, address, end in (("near", "10.9.0.1", None), ("far", FAR_HOST, pid)):
            run(f"ip address add {address}/24 dev {name}", end)
            run(f"ip link set {name} up", end)
        yield pid


def measure(workload, args, round_trip_ms=0, shards=1):
    """Returns the median step, its MB, and its time in both ends' kernels."""
    spawn = multiprocessing.get_context("spawn").Process
    relays = [
        spawn(target=relay, args=[port, round_trip_ms / 2e3], daemon=True)
        for port in PORTS[shards]
        if round_trip_ms
    ]
    for delaying in relays:
        delaying.start()
    address = [f"{'127.0.0.1' if relays else FAR_HOST}:{port}" for port in PORTS[shards]]
    times = []
    with es.connect(address, connect_timeout=60) as fleet, tables_of(fleet, workload) as tables:
        problem = Problem(workload, tables, args.device)
        with es.Writer(fleet, tables) as writer:
            for number in range(SETS + args.steps):
                start = time.perf_counter()
                problem.step(writer, number)
                times.append(1e3 * (time.perf_counter() - start))
        totals = fleet.statistics()
    moved = totals.sent_bytes + totals.received_bytes
    work = totals.route_seconds + totals.combine_seconds
    work += totals.shard_check_seconds + totals.shard_kernel_seconds
    for delaying in relays:
        delaying.kill()
        delaying.join()
    return statistics.median(times[SETS:]), moved / len(times) / 1e6, 1e3 * work / len(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        again = [sys.executable, *sys.argv, "--inside"]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *again])

    def workload(batch):
        return scaled(WORKLOADS["criteo-1hot"], 0.01, batch)

    with shards_beyond_a_link(args.device) as pid:
        runs = {batch: measure(workload(batch), args) for batch in (0.02, 0.2, 0.4)}
        steps, megabytes, kernels = np.array(list(runs.values())).T
        slope, fixed = np.polyfit(megabytes, steps - kernels, 1)
        fitted = {"fixed_ms": float(fixed), "host_gb_s": float(1 / slope)}
        print("fitted:", {name: round(value, 2) for name, value in fitted.items()})
        print("shards   Gb/s  round trip      MB    step   model")
        for shards, link, round_trip, batch in (
            (1, 0.2, 0, 0.2),
            (1, 0.5, 0, 0.4),
            (1, 2, 0, 0.2),
            (1, 2, 0, 0.4),
            (1, 0.5, 2, 0.2),
            (1, 0.5, 10, 0.02),
            (1, 2, 30, 0.2),
            (2, 0.5, 0, 0.2),
            (2, 0.5, 10, 0.02),
            (2, 2, 30, 0.2),
        ):
            shape = f"root tbf rate {link}gbit burst 128k latency 50ms"
            run(f"tc qdisc replace dev near {shape}")
            run(f"tc qdisc replace dev far {shape}", pid)
            step, moved, _ = measure(workload(batch), args, round_trip, shards)
            known = {"round_trip_ms": round_trip, "kernel_ms": runs[batch][2]}
            model = sizing.step_ms(moved, link, shards=shards, **known, **fitted)
            figures = f"{moved:7.1f} {step:7.1f} {model:7.1f}"
            print(f"{shards:6} {link:6} {round_trip:11} {figures}", flush=True)


if __name__ == "__main__":
    main()
