"""Python programs written against the release still find every name, and can make every call."""

import dataclasses

import embedshard as es
import pytest
from surfaces import broken, python, released


def test_every_promise_holds():
    assert broken(released("python"), python.describe()) == []


def replace(owner, name, function):
    return lambda patch: patch.setattr(owner, name, function)


def delete(owner, name):
    return lambda patch: patch.delattr(owner, name)


def constant(*fields):
    kind = dataclasses.make_dataclass("Constant", fields, frozen=True)
    kind.__module__ = "embedshard"
    return replace(es, "Constant", kind)


LOST = type("InvalidArgumentError", (es.Error,), {"__module__": "embedshard"})
BREAKS = {
    "new_writer_id: is exported": delete(es, "new_writer_id"),
    "Writer.staged: can be read": delete(es.Writer, "staged"),
    "Optimizer.wait: can be called": delete(es.torch.Optimizer, "wait"),
    "Fleet.drop: takes name by keyword": replace(es.Fleet, "drop", lambda self, table: 0),
    "Fleet.drop: takes name at position 0": replace(es.Fleet, "drop", lambda self, *, name: 0),
    "Fleet.drop: requires force": replace(es.Fleet, "drop", lambda self, name, force: 0),
    "name defaults to None": replace(es.Fleet, "restore", lambda self, name="": 0),
    "Constant: field 0 is value": constant(("scale", float, 1.0), ("value", float, 0.0)),
    "derives from builtins's ValueError": replace(es, "InvalidArgumentError", LOST),
    "Pooling: includes 'max'": replace(es, "Pooling", str),
}


@pytest.mark.parametrize("promise", BREAKS)
def test_a_break_is_noticed(monkeypatch, promise):
    BREAKS[promise](monkeypatch)
    assert any(promise in line for line in broken(released("python"), python.describe()))


def test_additions_pass(monkeypatch):
    replace(es.Fleet, "drop", lambda self, name=None, force=False, *, quiet=False: 0)(monkeypatch)
    constant(("value", float, 0.0), ("scale", float, 1.0))(monkeypatch)
    monkeypatch.setattr(es.Fleet, "brand_new", lambda self, needed: 0, raising=False)
    assert broken(released("python"), python.describe()) == []
