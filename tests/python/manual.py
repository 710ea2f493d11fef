"""Reads the Python samples out of the project's pages."""

import re
from pathlib import Path


def samples(page):
    text = (Path(__file__).resolve().parents[2] / page).read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
