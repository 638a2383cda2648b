"""What a registry should serve, given what it has heard of. It has no clock, counter or SQL."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Version:
    id: str
    first: str
    workload: str
    stored_by: str  # The commit or run of the first version
    run: str | None
    score: float | None
    failed: bool = False
    after: frozenset = frozenset()  # Every version that its registry had held


@dataclass(frozen=True, eq=False)
class Revert:
    subject: str


@dataclass(frozen=True, eq=False)
class Undo:
    reverts: frozenset


@dataclass(frozen=True, eq=False)
class Deletion:
    id: str
    firsts: frozenset


@dataclass(frozen=True)
class Sighting:
    """A record that some registry had when it pruned or deleted."""

    workload: str
    first: str


@dataclass(frozen=True, eq=False)
class Pin:
    first: str
    causes: frozenset
    ends: frozenset


@dataclass(frozen=True, eq=False)
class Unpin:
    causes: frozenset
    ends: frozenset


@dataclass
class Model:
    rows: set = field(default_factory=set)
    facts: set = field(default_factory=set)
    ever: set = field(default_factory=set)

    def copy(self):
        return Model(set(self.rows), set(self.facts))

    def hold(self, rows):
        self.rows |= set(rows)
        self.ever |= {row.id for row in self.rows}

    def all(self, *kinds):
        return [fact for fact in self.facts if isinstance(fact, kinds)]

    def reverts(self):
        return set(self.all(Revert)).difference(*(x.reverts for x in self.all(Undo)))

    def reverted(self):
        return {x.subject for x in self.reverts()}

    def withdrawn(self):
        gone = self.reverted()
        deleted = {first for x in self.all(Deletion) if x.id not in gone for first in x.firsts}
        return {x for x in self.rows if x.first in deleted or gone & {x.stored_by, x.run}}

    def may_be_live(self):
        """For each record, its versions that none has seen. Failures among them go first."""
        counting, found = self.rows - self.withdrawn(), {}
        for first in {x.first for x in counting}:
            own = [x for x in counting if x.first == first]
            latest = [x for x in own if not any(x.id in other.after for other in own)]
            found[first] = [x for x in latest if x.failed] or latest
        return found

    def standing_pins(self):
        gone = self.reverted()
        in_force = [x for x in self.all(Pin, Unpin) if not x.causes & gone]
        return {x for x in in_force if isinstance(x, Pin)}.difference(*(x.ends for x in in_force))

    def rivals(self, workload):
        live = self.may_be_live()
        usable = {k for k, (x, *_) in live.items() if x.workload == workload and not x.failed}
        return {x for x in self.standing_pins() if x.first in usable}

    def pin(self, version, causes=()):
        rivals = self.rivals(version.workload)
        if {x.first for x in rivals} != {version.first}:
            ends = frozenset(rivals).union(*(x.ends for x in rivals))
            self.facts.add(Pin(version.first, frozenset(causes), ends))

    def unpin(self, workload):
        self.facts.add(Unpin(frozenset(), frozenset(self.rivals(workload))))

    def demote(self, first, run):
        own = frozenset(x for x in self.standing_pins() if x.first == first)
        self.facts.add(Unpin(frozenset([run]), own))

    def revert(self, subject, undo):
        standing = frozenset(x for x in self.reverts() if x.subject == subject)
        if undo or not standing:
            self.facts.add(Undo(standing) if undo else Revert(subject))

    def delete(self, id, workload):
        self.facts |= {Sighting(workload, x.first) for x in self.rows if x.workload == workload}
        seen = (x.first for x in self.all(Sighting) if x.workload == workload)
        self.facts.add(Deletion(id, frozenset(seen)))

    def prune(self, removed):
        self.rows -= removed
        self.facts |= {Sighting(x.workload, x.first) for x in removed}
