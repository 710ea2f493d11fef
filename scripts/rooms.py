"""Fails if an include points the wrong way between rooms, or closes a cycle.

The list of rooms is the one that CMake writes: a line "ROOM: USED..." for each.
"""

import argparse
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# A room may use only its own top folder and those of a lower layer.
LAYERS = {"base": 0, "kernels": 1, "table": 2, "proto": 2, "wire": 3, "client": 4, "server": 4}
# These put a server in a trainer's process, or make one call others, and so may use both.
JOINERS = {"client/in_process", "client/python", "server/peers"}
SUFFIXES = {".cc", ".h", ".cu", ".cuh"}
PUBLIC_HEADERS = "client/include"

Rooms = dict[str, list[str]]


def read_rooms(path: Path) -> Rooms:
    lines = (line.split(":") for line in path.read_text().splitlines())
    return {room: used.split() for room, used in lines}


def layer_faults(rooms: Rooms) -> Iterator[str]:
    for room, uses in rooms.items():
        top = room.split("/")[0]
        for used in uses:
            other = used.split("/")[0]
            if other != top and room not in JOINERS and LAYERS[other] >= LAYERS[top]:
                yield f"{room} may not use {used}: {other}/ does not lie below {top}/"


def reach(room: str, rooms: Rooms) -> set[str]:
    return {room}.union(*(reach(used, rooms) for used in rooms[room]))


def room_of(file: PurePosixPath, rooms: Rooms) -> str | None:
    return next((str(folder) for folder in file.parents if str(folder) in rooms), None)


def includes_of(file: PurePosixPath, root: Path) -> Iterator[PurePosixPath]:
    """Yields the project's own files that this one includes. A generated header is its .proto."""
    for name in re.findall(r'(?m)^\s*#\s*include\s*["<](.+?)[">]', (root / file).read_text()):
        places = [name, f"{PUBLIC_HEADERS}/{name}", f"{file.parent}/{name}"]
        places.append("proto/" + name.replace(".pb.h", ".proto"))
        found = next((root / place for place in places if (root / place).is_file()), None)
        if found is not None and found.resolve().is_relative_to(root):
            yield PurePosixPath(found.resolve().relative_to(root))


def include_faults(root: Path, rooms: Rooms) -> Iterator[str]:
    # A module is a header with the source files of its name.
    modules: dict[str, set[str]] = {}
    paths = (path for top in LAYERS for path in sorted((root / top).rglob("*")))
    for path in (path for path in paths if path.suffix in SUFFIXES):
        file = PurePosixPath(path.relative_to(root))
        room = room_of(file, rooms)
        if room is None:
            yield f"{file} is in no room; declare one with embedshard_room()"
            continue
        module = str(file.with_suffix(""))
        allowed = reach(room, rooms)
        for included in includes_of(file, root):
            if room_of(included, rooms) not in allowed:
                yield f"{file} includes {included}, but {room} does not use that room"
            modules.setdefault(module, set()).update({str(included.with_suffix(""))} - {module})
    try:
        graphlib.TopologicalSorter(modules).prepare()
    except graphlib.CycleError as error:
        yield "these include each other in a cycle: " + " -> ".join(reversed(error.args[1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the checkout")
    parser.add_argument("rooms", type=Path, help="rooms.txt in a configured CMake folder")
    args = parser.parse_args()
    rooms = read_rooms(args.rooms)
    faults = [*layer_faults(rooms), *include_faults(args.root.resolve(), rooms)]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
