"""What `patch` did, as data and as a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tsfast.hosts.adapter import Dialect
from tsfast.hosts.dialects import BY_NAME


class PatchWarning(UserWarning):
    """`patch` skipped an operator or a layer, matched nothing, or met an internal error."""


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns under a header row."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@dataclass(repr=False)
class PatchReport:
    """`patched` maps qualified module names to dialects, and `skipped` maps them to reasons.

    `errors` holds the exception for each module that was skipped because tsfast itself failed.
    """

    patched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)

    @property
    def quirks(self) -> dict[str, tuple[str, ...]]:
        """For each dialect in use, the host's departures from the papers, kept because checkpoints depend on them."""
        return {dialect.name: dialect.quirks for dialect in self._get_dialects() if dialect.quirks}

    @property
    def host_calls(self) -> dict[str, str]:
        """For each dialect in use, the calls that still go to the host's own forward."""
        return {dialect.name: dialect.host_calls for dialect in self._get_dialects() if dialect.host_calls}

    def _get_dialects(self) -> list[Dialect]:
        return [BY_NAME[name] for name in self.patched.values() if name in BY_NAME]  # a search has none

    def __repr__(self) -> str:
        rows = [(name or "(model)", "patched", dialect) for name, dialect in self.patched.items()]
        rows += [(name or "(model)", "skipped", reason) for name, reason in self.skipped.items()]
        notes = [
            f"{name} keeps a quirk of the host: {quirk}" for name, quirks in self.quirks.items() for quirk in quirks
        ]
        notes += [f"{name} uses the host's own forward for: {calls}" for name, calls in self.host_calls.items()]
        total = f"{len(self.patched)} patched, {len(self.skipped)} skipped"
        return "\n".join([format_table([("module", "status", "dialect or reason"), *rows]), "", total, *notes])
