"""A trainer's commands, on a model whose groups are being rebuilt."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest

from lockstep.cluster.supervision.training.host import ClusterHost
from lockstep.protos.errors import UnavailableError


@pytest.mark.parametrize(
    ("running", "folder", "folder_too", "is_refused"),
    [
        ([False, False], "pages", True, True),
        ([False, True], "pages", True, False),
        ([False], "pages", False, False),
        ([False], None, True, False),
    ],
)
async def test_a_reset_fails_if_no_group_could_empty_the_folder(
    running, folder, folder_too, is_refused
):
    groups = [SimpleNamespace(with_ranks=mock.AsyncMock(return_value=each)) for each in running]
    edition = mock.Mock(fleets={"decode": SimpleNamespace(staying=groups)})
    edition.config.group.cache.kv_cache_dir = folder
    refusal = pytest.raises(UnavailableError, match="kv_cache_dir")
    with refusal if is_refused else contextlib.nullcontext():
        await ClusterHost(mock.Mock(), edition, mock.Mock()).reset_prefix_cache(folder_too)
    assert all(group.with_ranks.await_count == 1 for group in groups)
