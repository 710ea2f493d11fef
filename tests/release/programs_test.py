"""Scripts, dashboards and alerts written against the release's programs still work."""

import hashlib

from builds import Build
from surfaces import broken, metrics, programs, released
from tools import ROOT


def test_every_promise_of_the_programs_holds(today, tmp_path):
    assert broken(released("programs"), programs.describe(today, tmp_path)) == []


def test_every_metric_is_as_it_was(today, tmp_path):
    assert broken(released("metrics"), metrics.describe(today, tmp_path)) == []


def test_the_recorded_protocol_is_still_the_releases():
    digest = hashlib.sha256((ROOT / "proto/released.binpb").read_bytes()).hexdigest()
    assert {digest} == released("protocol"), "only scripts/record-release may change it"


def test_changed_programs_are_noticed(today, tmp_path):
    wrappers = {
        "embedshard": """
            unset EMBEDSHARD_TOKEN_FILE
            [[ $1 != delete ]] || exit 2
            "$real" "$@" | sed 's/"tables":\\([0-9]*\\)/"tables":"\\1"/g; s/--keep /--retain /'""",
        "embedshard-server": """
            exec "$real" "$@" > >(sed -u 's/default: 4096/default: 9/; s/ device=/ unit=/')""",
    }
    (tmp_path / "bin").mkdir()
    for name, script in wrappers.items():
        start = f"#!/usr/bin/env bash\nset -o pipefail\nreal='{today.folder}/bin/{name}'"
        (tmp_path / "bin" / name).write_text(start + script)
        (tmp_path / "bin" / name).chmod(0o755)
    report = "\n".join(broken(released("programs"), programs.describe(Build(tmp_path), tmp_path)))
    for promise in [
        "reads $EMBEDSHARD_TOKEN_FILE",
        "delete a-1: exits 0",
        "JSON.shards[].tables: can be int",
        "--keep: defaults to '0'",
        "--max_tables: defaults to '4096'",
        "the ready line is device=cpu",
    ]:
        assert promise in report
    assert "--max_update_ids" not in report


def test_changed_metrics_are_noticed_and_new_ones_pass(today, tmp_path):
    text = metrics.scrape(today, tmp_path)

    def breaks(old, new):
        before, now = (set(metrics.scrape_lines(each)) for each in (text, text.replace(old, new)))
        return "\n".join(broken(before & released("metrics"), now))

    assert "table_step: is a gauge" in breaks("_table_step", "_table_steps")
    assert "table_step: is a gauge" in breaks("table_step gauge", "table_step counter")
    assert "has the label training_job" in breaks("training_job=", "writer=")
    assert 'has kind="weights"' in breaks('"weights"', '"rows"')
    assert breaks('table="t"', 'table="t",namespace="n"') == ""
