"""Published experiments: a TOML configuration each, with a ``[figure]`` table that only `reproduce` reads."""

from pathlib import Path

FOLDER = Path(__file__).parent


def names() -> list[str]:
    """List the presets."""
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def located(target: str) -> str:
    """Return a preset's file, and any other target as it is."""
    return str(FOLDER / f"{target}.toml") if target in names() else target
