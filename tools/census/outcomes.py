"""What `patch` is known to reach in each model, so that losing one is a fault."""

from collections.abc import Iterable
from pathlib import Path

FILE = Path(__file__).with_name("outcomes.txt")
HEADER = (
    "# What patch reaches in each model. Written by `python tools/census --update [--exact]`.\n"
)


def known() -> dict[str, set[str]]:
    lines = [line.split() for line in FILE.read_text().removeprefix(HEADER).splitlines()]
    return {name: set(words) for name, *words in lines}


def _of_mode(words: set[str], exact: bool) -> set[str]:
    return {each for each in words if (each == "exact") == exact}


def lost(name: str, reached: set[str], exact: bool) -> list[str]:
    """Return what the model reached when the file was written, and does not now."""
    return sorted(_of_mode(known().get(name, set()), exact) - reached)


def update(rows: Iterable[tuple[str, set[str]]], exact: bool) -> None:
    every = known()
    for name, reached in rows:
        every[name] = _of_mode(every.get(name, set()), not exact) | reached
    lines = [" ".join([name, *sorted(words, reverse=True)]) for name, words in every.items()]
    FILE.write_text(HEADER + "\n".join(sorted(lines, key=str.lower)) + "\n")
