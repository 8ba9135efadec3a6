"""Which branch outcomes and attribute values of a host's code the probes have exercised."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from tsfast.hosts.verification.errors import VerificationError
from tsfast.hosts.verification.guards import NOT_NONE

type AttributeValue = tuple[str, Any]  # the attribute's name, and None, True, False or NOT_NONE


class Location(NamedTuple):
    description: str
    line: int
    column: int


class Coverage:
    def __init__(self) -> None:
        self._required: dict[tuple[Location, Hashable], str] = {}  # the error message for each missing outcome
        self._outcomes: set[tuple[Location, Hashable]] = set()
        self._attribute_values: set[AttributeValue] = set()
        self._flag_tests: set[tuple[Location, bool, frozenset[AttributeValue]]] = set()

    def require_outcome(self, location: Location, outcome: Hashable, message: str) -> None:
        self._required.setdefault((location, outcome), f"{location.description} {message}")

    def record_outcome(self, location: Location, outcome: Hashable) -> None:
        self._outcomes.add((location, outcome))

    def record_attribute(self, name: str, value: Any) -> None:
        self._attribute_values.add((name, value if isinstance(value, bool | None) else NOT_NONE))

    def record_flag_test(self, location: Location, outcome: bool, sources: frozenset[AttributeValue]) -> None:
        """A test of a local variable for truth or for None. `sources` are the attributes that it may alias."""
        self._flag_tests.add((location, outcome, sources))

    def save_observations(self) -> tuple[set[Any], ...]:
        return set(self._outcomes), set(self._attribute_values), set(self._flag_tests)

    def restore_observations(self, observations: tuple[set[Any], ...]) -> None:
        """Discard what a run observed whose results were not compared."""
        self._outcomes, self._attribute_values, self._flag_tests = observations

    def check_required_outcomes(self) -> None:
        for outcome, message in self._required.items():
            if outcome not in self._outcomes:
                raise VerificationError(message)

    def get_fixed_attributes(self) -> tuple[AttributeValue, ...]:
        """The attribute values that the match depends on, because no probe shows the effect of any other.

        They are of two kinds: flags and None values that were the same in every probe, and those that may have decided
        a test which went one way only.
        """
        values_by_name: dict[str, set[Any]] = defaultdict(set)
        for name, value in self._attribute_values:
            values_by_name[name].add(value)
        fixed = {
            (name, value)
            for name, value in self._attribute_values
            if len(values_by_name[name]) == 1 and value is not NOT_NONE
        }

        tests_by_location: dict[Location, list[tuple[bool, frozenset[AttributeValue]]]] = defaultdict(list)
        for location, outcome, sources in self._flag_tests:
            tests_by_location[location].append((outcome, sources))
        for tests in tests_by_location.values():
            outcomes, all_sources = zip(*tests, strict=True)
            if len(set(outcomes)) == 1:
                fixed |= frozenset.intersection(*all_sources)
        return tuple(sorted(fixed, key=str))
