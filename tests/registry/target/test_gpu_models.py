"""A GPU's identity is its architecture and its model."""

import pytest

from registry import Registry, Target, Workload, dispatch, resolve
from registry.errors import TargetError
from registry.rules import derive
from registry.target.gpu import Gpu

BARE, AMPERE = "cuda -arch=sm_90", "cuda -arch=sm_80 -model=a100-108sm"
H100, H200 = (f"{BARE} -model={model}" for model in ("h100-pcie-114sm", "h200-132sm"))
RELU = Workload.parse("relu(f32[4096])")


def commit(db, target, block_size, seconds):
    return db.commit(derive(RELU, target, {"s0.block_size": block_size}), seconds=seconds)


def served(db, target):
    with dispatch(db):
        found = resolve(RELU, target)
    return found.kind, found.record.id


def test_a_model_is_named_after_the_card_and_its_size():
    assert Gpu("NVIDIA H100 80GB HBM3", "sm_90", False, 132).model == "h100-80gb-hbm3-132sm"
    assert [str(Target.parse(text)) for text in (BARE, H100)] == [BARE, H100]
    with pytest.raises(TargetError, match="needs its architecture"):
        Target.parse("cuda -model=h200-132sm")


def test_limits_follow_from_the_name_alone():
    found = [Target.parse(text).limits.multiprocessors for text in (H100, BARE, f"{BARE} -model=x")]
    assert found == [114, 132, 132]


def test_two_models_do_not_rank_together_and_the_same_architecture_lends_first():
    with Registry(":memory:") as db:
        commit(db, AMPERE, 32, 1e-7)
        slow = commit(db, H100, 64, 2e-6)
        assert served(db, H200) == ("shared", slow.id)
        fast = commit(db, H200, 256, 1e-6)
        assert [served(db, H100), served(db, H200)] == [("exact", slow.id), ("exact", fast.id)]


def test_what_is_stored_under_a_bare_architecture_serves_each_model_until_it_has_its_own():
    with Registry(":memory:") as db:
        old = commit(db, BARE, 64, 1e-6)
        assert served(db, H200) == served(db, BARE) == ("exact", old.id)
        assert db.best(RELU, H200).id == old.id
        own = commit(db, H200, 256, 2e-6)
        assert [served(db, H200), served(db, BARE)] == [("exact", own.id), ("exact", old.id)]
        db.pin(old)
        assert served(db, H200) == ("manual", old.id)
        db.unpin(RELU, H200)
        assert served(db, H200) == ("exact", own.id)
