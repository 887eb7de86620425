"""Which addresses a name still gives, when each answer may show only some of them.

An address is remembered until it has been missing from more answers in a row than luck explains.
Only fresh answers count: a cache's repetition says nothing.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

# In an address's usual gaps. Luck lasts for n of them about once in e ** n.
_OVERDUE, _WITHDRAWN = 3, 20
_WITHDRAWN_SLOWLY = 2.5  # times the gap squared: 3 answers after a long run, 23 after a single one
_MOST_ANSWERS = 512  # older ones fade, since weights change


def family_of(address: str) -> Callable[[str], bool]:
    return lambda other: (":" in other) == (":" in address)


class Sighting(NamedTuple):
    given: int = 0
    answers: int = 0  # from the first that gave it to the latest that did
    missed: int = 0  # since then
    is_foreign: bool = False  # only the name's own servers gave it, and they may show another view

    @property
    def gap(self) -> float:
        """Answers for each that gives it. One that we have hardly seen may be rare."""
        return (self.answers + 2) / self.given

    def again(self, is_foreign: bool) -> "Sighting":
        given, answers = self.given + 1, self.answers + self.missed + 1
        if answers > _MOST_ANSWERS and given > 1:
            given, answers = given // 2, answers // 2
        return Sighting(given, answers, 0, self.is_foreign and is_foreign)


class History(NamedTuple):
    sightings: Mapping[str, Sighting] = {}  # by address
    rotates: bool = False  # an address has gone missing and come back
    cached_until: float = 0  # when a resolver's cache lets go of the latest fresh answer

    def heard(
        self,
        given: Collection[str],
        is_foreign: bool = False,
        covers: Callable[[str], bool] = lambda _: True,
    ) -> "History":
        """After a fresh answer, which is silent about the addresses that it does not cover."""
        sightings = {
            address: each._replace(missed=each.missed + covers(address))
            for address, each in self.sightings.items()
        }
        for address in given:
            before = self.sightings.get(address, Sighting(is_foreign=True))
            sightings[address] = before.again(is_foreign)
        rotates = self.rotates or not self._missing().isdisjoint(given)
        return self._replace(sightings=sightings, rotates=rotates)._settled()

    def shares_a_view_with(self, given: Collection[str]) -> bool:
        """Whether this answer of the name's own servers can speak for what the guest is given."""
        return any(a in given and not each.is_foreign for a, each in self.sightings.items())

    def heard_in_an_outage(self, given: Sequence[str]) -> "History":
        """From its own servers. What may be another view can supersede, and never withdraws."""
        in_family, is_ours = family_of(given[0]), self.shares_a_view_with(given)

        def covers(address: str) -> bool:
            each = self.sightings[address]
            is_first_news = not (self.rotates or each.missed)
            return in_family(address) and (is_ours or each.is_foreign or is_first_news)

        return self.heard(given, True, covers)

    def overdue(self, latest: Collection[str], is_asked: bool = False) -> set[str]:
        """The addresses that are worth more questions: all that are missing, if a person asks."""
        is_patient = self.rotates and not is_asked
        return {
            address
            for address, each in self.sightings.items()
            if address not in latest and each.missed > is_patient * _OVERDUE * each.gap
        }

    def without_the_withdrawn(self, latest: Collection[str], is_slow: bool = False) -> "History":
        """If each answer `is_slow`, costing a whole TTL, a name that never rotated needs fewer."""

        def patience(gap: float) -> float:
            quickly = _WITHDRAWN * gap
            return _WITHDRAWN_SLOWLY * gap**2 if is_slow and not self.rotates else quickly

        kept = {
            address: each
            for address, each in self.sightings.items()
            if address in latest or each.missed < patience(each.gap)
        }
        return self._replace(sightings=kept)._settled()

    def superseded(self) -> set[str]:
        """What counts as withdrawn in an outage, which cannot wait for more answers."""
        return set() if self.rotates else {a for a, each in self.sightings.items() if each.missed}

    def _missing(self) -> set[str]:
        return {a for a, each in self.sightings.items() if each.missed and not each.is_foreign}

    def _settled(self) -> "History":
        """A name that gives all its addresses at once has stopped rotating."""
        if not self.rotates or self._missing():
            return self
        sightings = {a: each._replace(answers=each.given) for a, each in self.sightings.items()}
        return self._replace(sightings=sightings, rotates=False)
