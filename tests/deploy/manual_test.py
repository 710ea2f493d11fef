"""The manual's commands, as printed, on a host that nothing else can reach."""

import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from tools import ROOT


def samples(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def shell(network, tmp_path):
    """Runs scripts as one. Whatever they leave running ends with them."""
    host = network.add_host("operator")
    host.mount(tmp_path, "/home", writable=True)
    host.mount("/etc/ssl", "/etc/ssl")
    return lambda *scripts: host.run("bash", "-ec", "\n".join(["cd /home", *scripts]))


def test_the_security_page_starts_a_shard_that_wants_its_token(shell):
    (start,) = samples("security.md")
    output = shell(start, "EMBEDSHARD_TOKEN_FILE= embedshard status || true")
    assert re.findall("SERVING|UNAUTHENTICATED", output) == ["SERVING", "UNAUTHENTICATED"]


def test_a_fleet_from_the_operations_page_takes_the_commands_for_checkpoints(shell, tmp_path):
    (start,) = samples("operations.md")
    timer, *_ = samples("checkpoints.md")
    export, imports = samples("serving.md")
    np.save(tmp_path / "vectors.npy", np.ones((4, 2), np.float32))
    save_file({"weight": np.ones((3, 2), np.float32)}, tmp_path / "users.safetensors")
    output = shell(
        start,
        "embedshard import items vectors.npy --optimizer=sgd",
        export,
        imports,
        timer.replace("10m", "1s").partition("#")[0] + "& timer=$!",
        "until embedshard checkpoints | grep auto-; do kill -0 $timer; sleep 0.1; done",
    )
    assert output.count("SERVING") == 2
    assert output.count("imported items") == 2
    assert "imported users" in output
    assert (tmp_path / "items.safetensors").read_bytes().endswith(np.ones(8, np.float32).tobytes())
