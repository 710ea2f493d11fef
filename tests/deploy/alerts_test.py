"""Runs alert_cases.yml through promtool, and checks that it and the docs cover every alert."""

from pathlib import Path

import pytest
from tools import ALERTS, ROOT, parse_yaml, run, tool

CASES = Path(__file__).with_name("alert_cases.yml")


@pytest.fixture(scope="module")
def rules():
    return parse_yaml(ALERTS.read_text())[0]["groups"][0]["rules"]


def test_the_alerts_behave_as_their_cases_say():
    assert "SUCCESS" in run(tool("promtool"), "test", "rules", CASES)


def test_each_alert_has_a_case_that_fires_and_one_that_does_not(rules):
    checks = [
        c for test in parse_yaml(CASES.read_text())[0]["tests"] for c in test["alert_rule_test"]
    ]
    covered = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert covered == {(rule["alert"], fires) for rule in rules for fires in (False, True)}


def test_the_docs_say_what_to_do_about_each_alert(rules):
    lines = (ROOT / "docs/monitoring.md").read_text().splitlines()
    for rule in rules:
        [row] = [line for line in lines if line.startswith(f"| `{rule['alert']}`")]
        assert rule["annotations"]["action"] in row
