"""A fleet without Ray: real `Node`s on threads, whose measurers are formulas."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from registry.schedule import Task
from registry.target import Target
from tests.tuner.search.fake import TARGET, Machine
from tuner.measure.fleet.fleet import Fleet
from tuner.measure.fleet.machine import MachineLost
from tuner.measure.fleet.node import Node
from tuner.search.driver import Driver
from tuner.search.fleet import spread
from tuner.search.settings import Settings

_numbers = itertools.count()


class Pretend(Node):
    """Its own link. `before(self, method)` runs ahead of each call, on the node's thread."""

    cores = 1

    def __init__(self, target=TARGET, before=lambda node, method: None, **facts):
        super().__init__()
        self.name, self.target = f"node {next(_numbers)}", Target.parse(target)
        self.machine, self.before, self.dead = Machine(), before, False
        self.ended = False
        self.facts = {"kernel": self.name, "host": str(self.target), **facts}
        self._thread = ThreadPoolExecutor(1)

    def call(self, method, /, *arguments):
        def run():
            self.before(self, method)
            if self.dead:
                raise MachineLost("its plug was pulled")
            return getattr(self, method)(*arguments)

        return self._thread.submit(run)

    def end(self):
        self.ended = True

    def describe(self, wanted, cores):
        return super().describe(wanted, cores) | self.facts

    def target_for(self, text, threads):
        return self.target if text in ("cpu", str(self.target)) else None

    def measurer(self, target, timeout):
        assert target == str(self.target)
        return self.machine


def dying_after(trials):
    def before(node, method):
        node.dead |= len(node.machine.trials) >= trials

    return before


def tune(nodes, specs, db, *, target="cpu", progress=None, **settings):
    """Nodes that are appended to the list later join the run."""
    known = set()

    def discover():
        new = [node for node in nodes if node not in known]
        known.update(new)
        return new

    fleet = Fleet(discover, [target])
    tasks, ready = spread(fleet, [Task(spec) for spec in specs], target, Settings(None, **settings))
    return Driver(tasks, db, ready, progress).run()
