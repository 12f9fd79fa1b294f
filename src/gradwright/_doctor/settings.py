"""What the user has asked of a watch. The processes that it starts get the same."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    # The first step in which every operation is followed.
    deep_from: int | None = None
    # Whether the Functions that the run calls are checked at its end.
    check: bool = False
    ignore: tuple[str, ...] = ()
    stop: bool = False
    # Installed packages that count as the user's own code.
    packages: tuple[str, ...] = ()
