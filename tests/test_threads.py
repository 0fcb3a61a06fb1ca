import os
import threading

import pytest

from pymc_falsify.threads import available_cores, repeat_on_threads, thread_map, use_cores


def on_two_threads(function):
    """What `function` gives on the calling thread and on a helper."""
    meeting, found = threading.Barrier(2, timeout=30), {}

    def task():
        meeting.wait()
        found[threading.get_ident()] = function()
        return False

    repeat_on_threads(task, 2)
    return found.pop(threading.get_ident()), *found.values()


def test_results_keep_their_order_and_nested_calls_get_one_thread():
    with use_cores(3):
        assert thread_map(lambda i: (i, available_cores()), range(50)) == [
            (i, 1) for i in range(50)
        ]
        assert available_cores() == 3


def test_an_error_in_a_helper_reaches_the_caller():
    caller = threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        on_two_threads(lambda: 1 / (threading.get_ident() == caller))


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or available_cores() < 2,
    reason="It needs Linux and two cores.",
)
def test_helpers_keep_off_one_core_and_the_caller_keeps_them_all():
    allowed = os.sched_getaffinity(0)
    # A new helper is placed from its second task on.
    calls = [on_two_threads(lambda: os.sched_getaffinity(0)) for _ in range(os.cpu_count() + 1)]
    assert all(own == allowed and helper <= allowed for own, helper in calls)
    assert any(len(helper) == len(allowed) - 1 for _, helper in calls)
