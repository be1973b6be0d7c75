"""Reading a maze's layout from a text drawing."""

import codecs
import os
import re
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FLOOR, WALL, GOAL = ".", "#", "G"
MAX_SIDE = 100
MAX_BYTES = 100_000
BUILTIN_MAZES = 20

_TILES = FLOOR + WALL + GOAL + GOAL.lower()
_LEGEND = f"draw with {FLOOR!r} for floor, {WALL!r} for wall and {GOAL!r} for the goal"


@dataclass(frozen=True)
class Layout:
    """A rectangle of 1 m tiles, with the origin at its lower left corner.

    Attributes:
        rows: The tiles as drawn, top row first: ``.`` is floor, ``#`` wall and ``G`` goal.
    """

    rows: tuple[str, ...]

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return len(self.rows[0]), len(self.rows)

    def tiles(self, kind: str) -> list[tuple[int, int]]:
        """Return the lower left corner ``(x, y)`` of every tile of one kind."""
        return [(x, y) for y, row in enumerate(self.rows[::-1]) for x, tile in enumerate(row) if tile == kind]

    def walls(self) -> NDArray[np.float64]:
        """Return the edges between open tiles and walls or the outside, shape ``(segments, 2, 2)``."""
        free = {*self.tiles(FLOOR), *self.tiles(GOAL)}
        edges = [
            edge
            for x, y in sorted(free)
            for neighbour, edge in (
                ((x - 1, y), ((x, y), (x, y + 1))),
                ((x + 1, y), ((x + 1, y), (x + 1, y + 1))),
                ((x, y - 1), ((x, y), (x + 1, y))),
                ((x, y + 1), ((x, y + 1), (x + 1, y + 1))),
            )
            if neighbour not in free
        ]
        return np.array(edges, dtype=np.float64)


def load_layout(maze: int | str | os.PathLike[str]) -> Layout:
    """Return a built-in maze by index, a file's by path (or text ending in ``.txt``), or a drawing's."""
    if isinstance(maze, str) and ("\n" in maze or not maze.lower().endswith(".txt")):
        return parse_layout(maze)
    if isinstance(maze, str | os.PathLike):
        return read_layout(Path(maze).expanduser())
    if isinstance(maze, bool) or not isinstance(maze, Integral) or not 0 <= int(maze) < BUILTIN_MAZES:
        raise ValueError(
            f"maze must be an index from 0 to {BUILTIN_MAZES - 1}, a drawing or a drawing's path, "
            f"got {maze!r}"
        )
    return read_layout(Path(__file__).with_name("mazes") / f"{maze:02d}.txt")


def read_layout(path: Path) -> Layout:
    """Read a drawing from a file in UTF-8, or in UTF-16 with a byte-order mark."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path}: a maze's file may hold at most {MAX_BYTES:,} bytes")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    # Tiles are ASCII, so a byte of another encoding is either part of the title or refused as a tile.
    return parse_layout(data.decode(encoding, errors="replace"), name=str(path))


def parse_layout(text: str, name: str = "maze") -> Layout:
    """Read a drawing.

    A title above it, blank lines, indentation, trailing spaces, letter case, line endings and a
    byte-order mark make no difference.

    Args:
        text: One line for each row of tiles, at most 100 by 100.
        name: What errors call the drawing.

    Raises:
        ValueError: If the drawing is no maze. The message names the line and the cause.
    """
    numbered = enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), start=1)
    lines = _without_title([(number, line.strip()) for number, line in numbered if line.strip()])
    if not lines:
        raise ValueError(f"{name}: found no row of tiles; {_LEGEND}. A path must end in .txt")
    first, width = lines[0][0], len(lines[0][1])
    for count, (number, row) in enumerate(lines, start=1):
        where = f"{name}, line {number}"
        if max(count, len(row)) > MAX_SIDE:
            raise ValueError(f"{where}: a maze may be at most {MAX_SIDE} by {MAX_SIDE} tiles")
        for column, tile in enumerate(row, start=1):
            if tile not in _TILES:
                raise ValueError(f"{where}: tile {column} is {tile!r}; {_LEGEND}")
        if len(row) != width:
            raise ValueError(f"{where}: {len(row)} tiles, but line {first} has {width}; make the rows equal")
    layout = Layout(tuple(row.upper() for _, row in lines))
    for kind, purpose in ((GOAL, "goal"), (FLOOR, "floor to start on")):
        if not layout.tiles(kind):
            raise ValueError(f"{name}, lines {first} to {lines[-1][0]}: there is no {purpose}; {_LEGEND}")
    if stranded := _stranded(layout):
        x, y = min(stranded)
        raise ValueError(
            f"{name}, line {lines[-1 - y][0]}: tile {x + 1} has no way to the goal; "
            f"open a way or fill it with {WALL!r}"
        )
    return layout


def _without_title(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Drop the leading lines of prose, but keep a mistyped first row so that it is reported."""
    for index, (_, line) in enumerate(lines):
        mostly_tiles = 2 * sum(map(line.count, _TILES)) > len(line)
        shaped_like_a_row = len(line) == len(lines[-1][1]) and " " not in line and {FLOOR, WALL} & {*line}
        if mostly_tiles or shaped_like_a_row:
            return lines[index:]
    return []


def _stranded(layout: Layout) -> set[tuple[int, int]]:
    """Return the floor tiles from which no goal can be reached."""
    unreached, frontier = set(layout.tiles(FLOOR)), layout.tiles(GOAL)
    while frontier:
        x, y = frontier.pop()
        reached = unreached & {(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)}
        unreached -= reached
        frontier.extend(reached)
    return unreached
