"""Reads a local fleet's metrics."""

import urllib.request


def metric(fleet, name, *labels):
    """Sums the samples that have all these labels, such as 'code="OK"', over the shards."""
    total = 0.0
    for url in fleet.metrics_urls:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            samples = [line.rsplit(" ", 1) for line in page.read().decode().splitlines() if line]
        for series, value in samples:
            if series.partition("{")[0] == name and all(label in series for label in labels):
                total += float(value)
    return total


def lookups(fleet):
    return metric(fleet, "embedshard_requests_total", 'method="Lookup"')
