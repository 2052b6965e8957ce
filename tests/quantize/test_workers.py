"""The quantiser's threads."""

import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.quantize.arithmetic import Workers


@settings(max_examples=40)
@given(st.integers(1, 4), st.lists(st.lists(st.integers(), max_size=6), max_size=6))
def test_nested_work_is_done_once_in_order_and_on_no_more_threads(threads, table):
    workers, callers = Workers(threads), []

    def negate(number):
        callers.append(threading.get_ident())
        return -number

    found = workers.map(lambda row: workers.map(negate, row), table)
    assert found == [[-number for number in row] for row in table]
    assert len(callers) == sum(map(len, table))
    assert len(set(callers)) <= threads


def test_work_started_earlier_neither_holds_up_a_map_nor_keeps_its_arrays():
    workers, begun, released = Workers(2), threading.Event(), threading.Event()
    earlier = workers.start(lambda _: begun.set() or released.wait(60), [0])
    assert begun.wait(60)
    kept = weakref.ref(array := np.arange(3))
    assert workers.map(array.item, range(3)) == [0, 1, 2]
    del array
    assert kept() is None
    released.set()
    assert earlier() == [True]


@pytest.mark.parametrize("threads", [1, 3])
def test_finished_work_keeps_no_arrays(threads):
    kept = weakref.ref(array := np.arange(3))
    finish = Workers(threads).start(array.item, range(3))
    del array
    assert finish() == [0, 1, 2]
    assert kept() is None


@pytest.mark.parametrize("threads", [1, 3])
def test_an_error_reaches_the_caller(threads):
    with pytest.raises(ZeroDivisionError):
        Workers(threads).map(lambda number: 1 / number, [2, 1, 0, 3])
