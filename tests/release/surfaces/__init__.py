"""What users can rely on, as sets of lines. Each module here describes one side of a build.

A line is a promise, such as "embedshard.connect: takes timeout by keyword", which a later build
must keep. The exception is a demand, "SUBJECT: requires NAME": a later build may drop one, and may
not add one to a subject that was released.
"""

from pathlib import Path

RECORDED = Path(__file__).parents[1] / "recorded"
DEMAND = ": requires "


def released(name):
    return set((RECORDED / f"{name}.txt").read_text().splitlines())


def broken(before, now):
    """Returns the promises that are gone, and the demands that are new."""
    subjects = {line.partition(": ")[0] for line in before}
    gone = [f"no longer true: {line}" for line in before - now if DEMAND not in line]
    new = [line for line in now - before if DEMAND in line and line.split(DEMAND)[0] in subjects]
    return sorted(gone + [f"new demand: {line}" for line in new])
