"""scripts/rooms.py, on small trees."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "rooms.py"
ROOMS = "base:\nproto:\nwire: base proto\nclient/include:\nclient/api: wire\nserver: wire\n"
FILES = {
    "base/clock.h": "#include <chrono>",
    "base/clock.cc": '#include "base/clock.h"',
    "proto/v1/shard.proto": "",
    "wire/frame.h": '#include "base/clock.h"\n#include "v1/shard.pb.h"',
    "wire/codec.h": '#include "wire/frame.h"',
    "client/include/embedshard/client.h": "",
    "client/api/fleet.cc": '#include "base/clock.h"',
    "server/shard.h": '#include "wire/codec.h"',
}


def check(root, files=None, rooms=ROOMS):
    for name, text in {**FILES, **(files or {}), "rooms.txt": rooms}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    command = [sys.executable, SCRIPT, root, root / "rooms.txt"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode == 0) == (result.stderr == "")
    return result.stderr


def test_includes_of_rooms_that_are_used_directly_or_not_pass(tmp_path):
    assert check(tmp_path) == ""


@pytest.mark.parametrize(
    ("file", "line", "included"),
    [
        ("client/api/fleet.cc", '#include "server/shard.h"', "server/shard.h"),
        ("client/api/fleet.cc", '#include "../../server/shard.h"', "server/shard.h"),
        ("base/queue.cc", "# include <wire/frame.h>", "wire/frame.h"),
        ("base/queue.cc", '#include "v1/shard.pb.h"', "proto/v1/shard.proto"),
        ("server/a.cc", '#include "embedshard/client.h"', "client/include/embedshard/client.h"),
    ],
)
def test_an_include_that_points_the_wrong_way_fails(tmp_path, file, line, included):
    assert f"{file} includes {included}, but" in check(tmp_path, {file: line})


def test_a_cycle_through_a_source_file_fails(tmp_path):
    fault = check(tmp_path, {"wire/frame.cc": '#include "wire/codec.h"'})
    assert "cycle" in fault
    assert "wire/frame -> wire/codec" in fault


def test_a_room_cannot_declare_its_way_past_the_layers(tmp_path):
    assert "client/cli may not use server" in check(tmp_path, rooms=ROOMS + "client/cli: server\n")


def test_a_file_outside_all_rooms_fails(tmp_path):
    assert "client/stray.cc is in no room" in check(tmp_path, {"client/stray.cc": ""})
