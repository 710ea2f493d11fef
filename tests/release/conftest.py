from pathlib import Path

import embedshard
import pytest
from builds import Build


@pytest.fixture(scope="session")
def today():
    """The build whose python/ is on PYTHONPATH."""
    return Build(Path(embedshard.__file__).absolute().parents[2])
