"""The metrics of a shard that has done a little of everything."""

import re

import embedshard as es
import numpy as np

# Labels whose values are the product's own words, and not a user's.
WORDS = {"code", "kind", "reason", "result", "stage"}
# Other metrics name only the methods that this client happened to call.
EVERY_METHOD = {"embedshard_requests_total", "embedshard_ids_total"}
# A CPU shard has no such series, so only the names within the program can be seen.
GPU_ONLY = ["embedshard_cache_lookups_total", "embedshard_table_host_memory_bytes"]


def scrape_lines(text):
    for line in text.splitlines():
        if family := re.fullmatch(r"# TYPE (embedshard_\w+) (\w+)", line):
            yield f"{family[1]}: is a {family[2]}"
        elif sample := re.fullmatch(r"(embedshard_\w+)(.*) \S+", line):
            name = sample[1]
            for label, value in re.findall(r'(\w+)="(.*?)"', sample[2]):
                yield f"{name}: has the label {label}"
                if label in WORDS or (label == "method" and name in EVERY_METHOD):
                    yield f'{name}: has {label}="{value}"'


def scrape(build, folder):
    with (
        build.shard(f"--checkpoint_dir={folder / 'saved'}") as shard,
        es.connect(shard.address, credentials=es.Credentials()) as fleet,
    ):
        table = fleet.table("t", capacity=9, dim=2, optimizer=es.RowwiseAdagrad())
        rows = np.ones((1, 2), "f")
        with es.Writer(fleet, [table], job="j") as writer:
            writer.step(fleet.lookup([es.Feature(table, [1])], [rows], save=True), [rows])
            fleet.save("a")
            return shard.scrape()


def describe(build, folder):
    program = (build.folder / "bin/embedshard-server").read_bytes()
    named = {f"{name}: is in the server" for name in GPU_ONLY if f"{name}\0".encode() in program}
    return {*scrape_lines(scrape(build, folder)), *named}
