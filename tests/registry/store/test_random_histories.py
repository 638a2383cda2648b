"""Random histories on three registries whose clocks disagree, against a small model."""

import contextlib
import dataclasses
import io
import itertools
import random
from datetime import timedelta

import pytest

from registry.exchange import export_records, import_records, importer
from registry.store import Registry, Trial
from tests.registry.store import postgres
from tests.registry.store.history_model import Model, Version
from tests.registry.store.support import AVX2, dense, killed_after, set_clock, tiled

WORKLOADS = {x.hash: x for x in (dense(4096), dense(4097))}
ACTIONS = {"commit": 3, "tune": 2, "manual": 3, "pin": 4, "unpin": 2, "verify": 4, "prune": 2}
ACTIONS |= {"delete": 1, "revert": 4, "undo": 3, "tag": 1}
ACTIONS |= {"export": 6, "merge": 8, "cut": 2, "kill": 2}


def served(db):
    return {x.workload_hash: (x.id, x.pinned) for x in db.find(top=1)}


class Member:
    """A registry, and the model of it."""

    def __init__(self, db, team):
        self.db, self.model, self.team, self.rng = db, Model(), team, team.rng
        self.pruned = set()
        self.skew = timedelta(minutes=self.rng.choice([-600, -5, 0, 5, 600]))

    def workload(self):
        return self.rng.choice(list(WORKLOADS.values()))

    def seconds(self):
        return self.rng.randint(1, 6)  # Few, so that there are ties.

    def schedule(self):
        return tiled(next(self.team.factors), self.workload())

    def live(self):
        """In an order that the seed decides, though the ids are random."""
        found = {x.id: x for x in self.db.find(status="ok")}
        return [found[id] for id in self.team.versions if id in found]

    def stored(self, record, by):
        version = Version(record.id, record.id, record.workload_hash, by, record.run, record.score)
        self.team.versions[record.id] = version
        self.model.hold([version])
        return version

    def commit(self):
        record = self.db.commit(self.schedule(), seconds=self.seconds())
        self.stored(record, self.db.log()[0].id)

    def tune(self):
        run = self.db.start_run(AVX2, compiler="1")
        trials = [Trial(self.schedule(), self.seconds()) for _ in range(2)]
        for record in self.db.commit_trials(run, trials):
            self.stored(record, run)

    def manual(self):
        factor = next(self.team.factors)
        (record,) = self.db.commit_manual(
            self.workload(), lambda _, x: bool(x.anchor.split(x.anchor.loops[0], factor)), AVX2
        )
        commit = next(x.id for x in self.db.log() if x.kind == "commit")
        self.model.pin(self.stored(record, commit), [commit])

    def pin(self):
        if live := self.live():
            self.db.pin(record := self.rng.choice(live))
            self.model.pin(self.team.versions[record.id])

    def unpin(self):
        self.db.unpin(workload := self.workload(), AVX2)
        self.model.unpin(workload.hash)

    def verify(self):
        run, live = self.db.start_run(AVX2, compiler="1"), self.live()
        for record in self.rng.sample(live, min(2, len(live))):
            if failed := self.rng.random() < 0.3:
                new = self.db.demote(record, status="wrong", error="NaN", run=run)
                self.model.demote(record.first, run)
            else:
                new = self.db.retime(record, seconds=self.seconds(), run=run)
            change = {"run": run, "score": new.score, "after": frozenset(self.model.ever)}
            old = self.team.versions[record.id]
            self.team.versions[new.id] = dataclasses.replace(
                old, id=new.id, failed=failed, **change
            )
            self.model.hold([self.team.versions[new.id]])

    def prune(self):
        before = served(self.db)
        self.db.prune(self.rng.randint(1, 3))
        removed = self.model.rows - self.rows()
        assert served(self.db) == before and not any(x.failed for x in removed)
        self.model.prune(removed)
        self.pruned |= removed

    def delete(self):
        if any(self.db.definitions(workload=(workload := self.workload()))):
            self.model.delete(self.db.delete(workload).id, workload.hash)

    def revert(self, undo=False):
        here = {x.id for x in self.db.log() if x.kind in ("run", "commit", "delete")}
        here &= self.model.reverted() if undo else here
        if choices := [id for id in self.team.entries if id in here]:
            self.db.revert(subject := self.rng.choice(choices[-8:]), undo=undo)
            self.model.revert(subject, undo)

    def undo(self):
        self.revert(undo=True)

    def tag(self):
        self.db.tag(name := f"v{next(self.team.factors)}")
        self.team.tags.append((self.db, name, served(self.db)))

    def export(self):
        export_records(self.db, stream := io.StringIO())
        live = {self.team.versions[x.id] for x in self.db.find()}
        self.team.exports.append((stream.getvalue(), self.model.copy(), live))

    def some_export(self):
        if not self.team.exports or self.rng.random() < 0.5:
            self.rng.choice(self.team.members).export()
            return self.team.exports[-1]
        return self.rng.choice(self.team.exports)

    def read(self, text):
        self.team.file.write_text(text)
        return import_records(self.db, self.team.file)

    def merge(self, export=None):
        text, source, _ = export or self.some_export()
        assert self.read(text).problems == []
        self.model.facts |= source.facts
        self.model.hold(source.rows)

    def cut(self):
        text, _, live = self.some_export()
        assert self.read(text[: self.rng.randrange(text.index("\n"), len(text) - 1)]).skipped
        assert self.rows() - self.model.rows <= live
        self.model.hold(self.rows())

    def kill(self):
        text, source, _ = self.some_export()
        before, logged = self.rows(), self.db.events()
        with killed_after(self.db, self.rng.randint(1, 4)):
            self.read(text)
        if (self.rows(), self.db.events()) != (before, logged):
            self.model.facts |= source.facts
            self.model.hold(self.rows())
            assert {x for x in source.rows if x.failed} <= self.model.rows

    def rows(self):
        return {self.team.versions[x.id] for x in self.db.find(retired=True)}

    def check(self):
        versions, records = self.team.versions, list(self.db.find(retired=True))
        assert {versions[x.id] for x in records} == self.model.rows
        assert {versions[x.id] for x in records if x.withdrawn} == self.model.withdrawn()
        live, allowed = [versions[x.id] for x in records if not x.retired], self.model.may_be_live()
        # A tag may keep an old version of a record that was pruned. That need not be live again.
        gone = {x.first for x in self.pruned} - {x.first for x in live}
        assert sorted(x.first for x in live) == sorted(allowed.keys() - gone)
        assert all(x in allowed[x.first] for x in live)
        for digest, workload in WORKLOADS.items():
            best = self.db.best(workload, AVX2)
            scores = [x.score for x in live if x.workload == digest and x.score]
            if rivals := self.model.rivals(digest):
                assert best.pinned and best.first in {x.first for x in rivals}
            else:
                expected = (min(scores), False) if scores else None
                assert (best and (best.score, best.pinned)) == expected


class Team:
    def __init__(self, seed, file):
        self.rng, self.file, self.factors = random.Random(seed), file, itertools.count(2)
        self.versions, self.entries, self.exports, self.tags, self.members = {}, {}, [], [], []


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.sampled
def test_random_histories_serve_what_the_model_says(kind, long, tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "BATCH_ROWS", 5)
    seeds = {"sqlite": range(80 if long else 2), "postgres": range(-10 if long else -1, 0)}
    for seed in seeds[kind]:
        print("seed", seed)
        with contextlib.ExitStack() as stack:

            def member(team, address=":memory:", stack=stack):
                return Member(stack.enter_context(Registry(address)), team)

            team = Team(seed, tmp_path / "export.jsonl")
            first = postgres.server().new_database() if kind == "postgres" else ":memory:"
            team.members = [member(team, first), member(team), member(team)]
            play(team, monkeypatch)
            converge(team, [member(team), member(team)])


def play(team, monkeypatch):
    for action in team.rng.choices(list(ACTIONS), ACTIONS.values(), k=60):
        actor = team.rng.choice(team.members)
        set_clock(monkeypatch, actor.skew)
        before = actor.db.log()
        getattr(actor, action)()
        actor.check()
        if action not in ("merge", "cut", "kill"):
            new = [x for x in actor.db.log() if x not in before]
            assert actor.db.log() == new + before
            team.entries |= dict.fromkeys(x.id for x in new if x.kind != "pin")
    for db, name, then in team.tags:
        assert served(db.at(name)) == then


def converge(team, newcomers):
    """Everyone who reads all the exports, in any order, serves the same."""
    team.exports = team.rng.sample(team.exports, min(2, len(team.exports)))
    for member in team.members:
        member.export()
    everyone = team.members + newcomers
    for member in everyone:
        for export in team.rng.sample(team.exports, len(team.exports)):
            member.merge(export)
        member.check()
        assert member.db.check() == []
    states = [(served(x.db), set(x.db.find()), x.db.log()) for x in everyone]
    assert all(state == states[0] for state in states)
