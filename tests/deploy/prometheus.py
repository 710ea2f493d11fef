"""A real Prometheus, with the project's alerts."""

import contextlib
import json
import time
import urllib.parse
import urllib.request

import prometheus_client
from embedshard.prometheus import TrainerCollector
from tools import ALERTS, PANELS, daemon, expand, free_ports, tool, wait_for


class Prometheus:
    def __init__(self, port, targets):
        self._targets = targets
        self._url = f"http://127.0.0.1:{port}/api/v1"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, path, **parameters):
        with self._opener.open(f"{self._url}/{path}?{urllib.parse.urlencode(parameters)}") as reply:
            return json.load(reply)["data"]

    def query(self, expression):
        """Returns the values by their labels' values, joined in order of the labels' names."""
        return {
            " ".join(value for _, value in sorted(each["metric"].items())): float(each["value"][1])
            for each in self.get("query", query=expression)["result"]
        }

    def shown(self, title, job="embedshard", target=0):
        """Returns what one query of a panel gives."""
        [panel] = [panel for panel in PANELS if panel["title"] == title]
        return self.query(expand(panel["targets"][target], job))

    def firing(self, job):
        """Returns the summaries of a fleet's alerts, by their names."""
        summaries = {}
        for alert in self.get("alerts")["alerts"]:
            labels = alert["labels"]
            if alert["state"] == "firing" and labels["job"] in (job, f"{job}-trainers"):
                summaries.setdefault(labels["alertname"], []).append(
                    alert["annotations"]["summary"]
                )
        return summaries

    def await_scrapes(self):
        """Returns once each target has been scraped since this call."""
        fresh = f"timestamp(up) > {time.time()} and up == 1"
        wait_for("a scrape of each target", lambda: len(self.query(fresh)) == self._targets)

    def names(self):
        return {name for name in self.get("label/__name__/values") if name.startswith("embedshard")}


@contextlib.contextmanager
def exporting(fleet):
    """Serves a trainer's view of the fleet, and yields the URL."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(TrainerCollector(fleet))
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1", registry)
    with server:
        try:
            yield f"http://127.0.0.1:{server.server_port}/metrics"
        finally:
            server.shutdown()


@contextlib.contextmanager
def scraping(folder, fleets, interval=0.5):
    """`fleets` has the URLs of each fleet's shards and of its trainers, by its job label."""
    jobs = {}
    for job, (shards, trainers) in fleets.items():
        jobs |= {job: shards, f"{job}-trainers": trainers}
        rules = ALERTS.read_text().replace('job="embedshard', f'job="{job}')
        (folder / f"{job}.rules").write_text(rules)
    every = f"{interval * 1000:.0f}ms"
    config = {
        "global": {
            "scrape_interval": every,
            "evaluation_interval": every,
        },
        "rule_files": [f"{folder}/*.rules"],
        "scrape_configs": [
            {
                "job_name": job,
                "static_configs": [
                    {"targets": [urllib.parse.urlsplit(url).netloc for url in urls]}
                ],
            }
            for job, urls in jobs.items()
        ],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    [port] = free_ports(1)
    with daemon(
        folder / "prometheus.log",
        tool("prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/series",
        f"--web.listen-address=127.0.0.1:{port}",
    ):
        yield Prometheus(port, sum(map(len, jobs.values())))
