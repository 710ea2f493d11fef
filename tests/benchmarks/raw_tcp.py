"""Prints the GB/s that plain sockets carry over loopback, from one process to another."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

BLOCK = 1 << 20


def rate(connections, seconds=1.0):
    """Returns bytes a second."""

    def receive(peer):
        block, total = bytearray(BLOCK), 0
        with peer:
            while count := peer.recv_into(block, BLOCK, socket.MSG_WAITALL):
                total += count
        return total

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        words = map(str, (server.getsockname()[1], connections, seconds))
        with subprocess.Popen([sys.executable, __file__, *words]):
            peers = [server.accept()[0] for _ in range(connections)]
            start = time.perf_counter()
            with ThreadPoolExecutor(connections) as threads:
                total = sum(threads.map(receive, peers))
            return total / (time.perf_counter() - start)


def send(port, connections, seconds):
    peers = [socket.create_connection(("127.0.0.1", port)) for _ in range(connections)]
    end = time.perf_counter() + seconds

    def fill(peer):
        block = b"x" * BLOCK
        with peer:
            while time.perf_counter() < end:
                peer.sendall(block)

    with ThreadPoolExecutor(connections) as threads:
        list(threads.map(fill, peers))


if __name__ == "__main__":
    if sys.argv[1:]:
        send(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
    else:
        print(f"{rate(8) / 1e9:.1f}")
