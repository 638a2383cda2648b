"""Nesting, re-entry, exceptions, threads and asyncio tasks."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from registry import dispatch, resolve
from registry.dispatch import context
from tests.registry.dispatch.support import AVX512, dense, factors, tiled, tiling


def rows(size=48):
    """The row tile that answers here, or None for the default."""
    answer = resolve(dense(size), AVX512)
    return None if answer.kind == "default" else factors(answer.schedule)[0]


def test_the_inner_block_is_asked_first_and_the_outer_still_answers(db, other):
    db.commit_many([(tiled(dense(48), 4), 1.0), (tiled(dense(50), 5), 1.0)])
    other.commit(tiled(dense(48), 3), seconds=9.0)
    with dispatch(db) as outer:
        with dispatch(other) as inner:
            assert [rows(48), rows(50)] == [3, 5]
        assert rows(48) == 4
    assert rows(48) is None
    assert (len(outer.resolutions), len(inner.resolutions)) == (3, 2)


def test_the_innermost_block_sets_the_options(db):
    db.commit(tiled(dense(48)), seconds=1.0)
    with dispatch(db, on_miss="error"):
        with dispatch(share=False):
            assert [rows(48), rows(50)] == [6, None]
        assert rows(50) == 6


def test_a_block_is_left_by_an_exception_and_can_be_entered_within_itself():
    block = dispatch(tiling(2))
    with pytest.raises(KeyError), block:
        raise KeyError
    assert rows() is None
    with block, dispatch(tiling(3)):
        with block:
            assert rows() == 2
        assert rows() == 3
    assert rows() is None
    assert len(block.resolutions) == 2


def test_generators_may_leave_their_blocks_in_any_order():
    def inside(count):
        with dispatch(tiling(count)):
            yield

    first, second = inside(2), inside(3)
    next(first), next(second)
    first.close()
    assert rows() == 3
    second.close()
    assert rows() is None


def test_each_thread_sees_its_own_blocks_and_one_block_serves_many(db):
    db.commit(tiled(dense(), 7), seconds=1.0)
    common, together = dispatch(db.path), threading.Barrier(4, timeout=60)

    def work(count):
        with common:
            together.wait()
            stored = rows()
            with dispatch(tiling(count)):
                together.wait()
                own = rows()
        return stored, own, rows()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 5))) == [(7, n, None) for n in range(1, 5)]
    assert len(common.resolutions) == 8


def test_each_asyncio_task_sees_its_own_blocks():
    async def work(count, together):
        with dispatch(tiling(count)):
            await together.wait()
            own = rows()
            await together.wait()
        return own, rows()

    async def main():
        together = asyncio.Barrier(3)
        with dispatch(tiling(7)):
            return await asyncio.gather(*(work(n, together) for n in (1, 2, 3)))

    assert asyncio.run(main()) == [(1, 7), (2, 7), (3, 7)]


def test_a_block_keeps_its_latest_answers_and_every_miss(monkeypatch):
    monkeypatch.setattr(context, "MOST_LOGGED", 3)
    with dispatch() as block:
        answers = [resolve(f"exp(f32[{n}])") for n in (1, 2, 3, 4, 5, 5)]
    assert block.resolutions == answers[-3:]
    assert block.misses == block.untuned == [answer.task for answer in answers[:5]]
