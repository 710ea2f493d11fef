"""For each line of input, forks a job's ranks and kills each a moment after its first step."""

import json
import os
import signal
import sys
import time

import embedshard as es
from shards import count, counter


def train(addresses, ranks, rank, writer_id, begun):
    fleet = es.connect(addresses, cpu_threads=1)
    table = counter(fleet)
    options = {"job": "j", "id": writer_id, "rank": rank, "world_size": ranks}
    writer = es.Writer(fleet, [table], **options) if ranks else None
    count(table, writer)
    os.write(begun, b".")
    os.close(begun)
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        count(table, writer)


def main():
    for line in sys.stdin:
        ranks, delays = json.loads(line)
        writer_id = int.from_bytes(os.urandom(7)) + 1
        waiting, begun = os.pipe()
        children = []
        for rank in range(len(delays)):
            if (child := os.fork()) == 0:
                try:
                    train(sys.argv[1], ranks, rank, writer_id, begun)
                except es.Error as error:
                    print(error, file=sys.stderr)
                finally:
                    os._exit(1)
            children.append(child)
        os.close(begun)
        with os.fdopen(waiting, "rb") as pipe:
            started = len(pipe.read()) == len(children)
        for child, delay in zip(children, delays, strict=True):
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)
        print("killed" if started else "failed", flush=True)


if __name__ == "__main__":
    main()
