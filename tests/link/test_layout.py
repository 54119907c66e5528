from hypothesis import given
from hypothesis import strategies as st

from skerry.compress.layout import Recipe, Spec
from skerry.compress.method import Method


def recipe(sizes, every=100, **fields):
    specs = tuple(Spec(f"t{index}", (size,), "trainable", "float32") for index, size in enumerate(sizes))
    return Recipe(specs, every, Method(), **fields)


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=40), st.integers(1, 500), st.integers(1, 70))
def test_every_tensor_has_one_fragment_and_one_owner(sizes, every, owners):
    plan = recipe(sizes, every)
    assert [index for fragment in plan.fragments() for index in fragment] == list(range(len(sizes)))
    assert len(plan.fragments()) <= every
    slots = plan.slots(owners)
    loads = [sum(size for index, size in enumerate(sizes) if slots[index] == slot) for slot in range(owners)]
    assert sum(loads) == sum(sizes)
    assert max(loads) - min(loads) <= max(sizes)
    assert loads[0] == min(loads)


def test_only_settings_that_nobody_chose_follow_the_number_of_islands():
    chosen, left = recipe([1], 112), recipe([1], 112, adapts=True)
    assert chosen.among(8) == left.among(5) == (112, Method())
    assert left.among(6) == left.among(200) == (68, Method(bits=2, lr=1.5))
    assert "every=112 is given here, and left to Skerry in the run" in chosen.difference(left)
    assert "every=112 is given in the run, and left to Skerry here" in left.difference(chosen)


def test_differences_are_named():
    assert recipe([1, 2]).difference(recipe([1, 2])) is None
    assert "t1 (shape [3]) here, and t1 (shape [2]) in" in recipe([1, 3, 9]).difference(recipe([1, 2, 8]))
    assert "missing here, and t1" in recipe([1]).difference(recipe([1, 2]))
    other = recipe([2], signature={"vocabulary": "b"})
    assert "different vocabulary: a here" in recipe([1], signature={"vocabulary": "a"}).difference(other)
