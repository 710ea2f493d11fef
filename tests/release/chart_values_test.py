"""A values file written for the release's chart still installs, and still means the same."""

import shutil

from surfaces import broken, chart, released
from tools import CHART


def test_every_value_works_as_it_did():
    before = released("chart")
    assert broken(before, chart.describe(CHART, chart.settings_in(before))) == []


def test_a_changed_default_a_tighter_schema_and_an_ignored_value_are_noticed(tmp_path):
    copy = shutil.copytree(CHART, tmp_path / "chart")

    def edit(pattern, old, new):
        for file in copy.glob(pattern):
            file.write_text(file.read_text().replace(old, new))

    edit("values.yaml", "keep: 3", "keep: 4")
    edit("values.schema.json", '"maximum": 1024', '"maximum": 512')
    edit("templates/*", ".Values.clusterDomain", '"cluster.local"')
    paths = "checkpoints.keep", "server.cpuThreads", "clusterDomain"
    before = {line for line in released("chart") if line.startswith(paths)}
    assert broken(before, chart.describe(copy, chart.settings_in(before))) == [
        "no longer true: checkpoints.keep: defaults to 3",
        "no longer true: clusterDomain: has an effect",
        "no longer true: server.cpuThreads: accepts 1024",
        "no longer true: server.cpuThreads: has an effect",
    ]
