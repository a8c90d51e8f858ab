"""Stops under a grammar are judged on the event loop, so the work for each token is bounded."""

from unittest import mock

import pytest

from lockstep.cluster.requests.grammars.progress import Progress
from lockstep.cluster.requests.replies.stops import StopScanner


def test_a_stop_finds_no_text_left_to_match():
    start = mock.Mock()
    progress, consume = Progress(start), start.deep_copy().consume_tokens
    for _ in range(100):
        progress.add("ab")
    progress.may_end_after("")
    assert consume.call_args_list == [mock.call([*b"ab"])] * 100


@pytest.mark.parametrize("include", [False, True])
def test_each_place_is_tried_once_however_many_stops_meet_there(include):
    passed, tried = [], []
    stops = ["a" * count for count in range(1, 20)] + ["a" * 40 + "b"]
    scanner = StopScanner(stops, include, lambda more: tried.append("".join(passed) + more))
    for _ in range(30):
        passed.append(scanner.feed("aaa"))
    assert sorted(map(len, tried)) == list(range(include, 90 + include))
