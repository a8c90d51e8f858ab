import errno
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lockstep.protos.errors import StartupError
from lockstep.workers.pages import folder as folder_module
from lockstep.workers.pages.folder import FolderTier
from lockstep.workers.pages.form import WHOLE, Form, Name, Records, Share

BLOCK = 4096
FORM = Form([[Share(0, 0, WHOLE, 0, 0, 1, BLOCK - 64)]], None)
NAMES = [Name(b"%32d" % number, WHOLE) for number in range(200)]
RECORD = np.zeros(BLOCK, np.uint8)


def tier_in(folder, records=20, fingerprint="fp"):
    return FolderTier(str(folder), records * BLOCK, Records(FORM, fingerprint))


def files_in(folder):
    return [path for path in folder.glob("*/*/*") if path.is_file()]


def test_writers_of_different_models_keep_to_one_limit_at_every_moment(tmp_path):
    def write(fingerprint):
        tier, most = tier_in(tmp_path, fingerprint=fingerprint), 0
        for name in NAMES[:40]:
            tier.put(name, RECORD)
            with tier._usage_file():  # so that no file is added or swept while they are counted
                most = max(most, len(list(tmp_path.glob("*/[!n]*/*"))))
        return most

    with ThreadPoolExecutor(3) as writers:
        assert 15 < max(writers.map(write, "abc")) <= 20


def test_the_least_recently_used_go_first_through_a_restart_with_a_lower_limit(tmp_path):
    tier = tier_in(tmp_path)
    for name in NAMES[:20]:
        tier.put(name, RECORD)
    assert tier.touch(NAMES[0]) and not tier.touch(NAMES[20])
    tier_in(tmp_path, records=5).put(NAMES[20], RECORD)
    assert list(filter(tier.has, NAMES)) == [NAMES[0], *NAMES[18:21]]


@pytest.mark.parametrize("usage", [b"", b"nonsense", b"9" * 20])
def test_a_damaged_count_is_made_again_and_what_a_crash_left_is_swept(tmp_path, usage):
    tier = tier_in(tmp_path, records=3)
    (tmp_path / "pages-1/new/left").write_bytes(bytes(3 * BLOCK))
    (tmp_path / "pages-1/usage").write_bytes(usage)
    (theirs := tmp_path / "not ours").write_text("kept")
    tier.put(NAMES[0], RECORD)
    assert len(files_in(tmp_path)) == 1 and tier.has(NAMES[0]) and theirs.exists()


def test_everything_is_private_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        (tmp_path / "pages-1").mkdir(0o777)
        tier_in(tmp_path).put(NAMES[0], RECORD)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_a_folder_that_cannot_be_used_stops_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"kv_cache_dir: cannot use .*file"):
        tier_in(tmp_path / "file")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(StartupError, match="belongs to another user"):
        tier_in(tmp_path)


def test_a_full_disk_leaves_no_torn_file_and_makes_room(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tier = tier_in(tmp_path)
    for name in NAMES[:10]:
        tier.put(name, RECORD)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", refuse)
        tier.put(NAMES[10], RECORD)
    assert list(filter(tier.has, NAMES)) == NAMES[1:10] and len(files_in(tmp_path)) == 9


def test_a_folder_that_is_removed_is_made_again(tmp_path):
    tier = tier_in(tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    assert tier.fetch(NAMES[:1]) == [None]
    with pytest.raises(FileNotFoundError):
        tier.put(NAMES[0], RECORD)
    tier.put(NAMES[0], RECORD)
    assert tier.has(NAMES[0])


def test_a_lock_that_is_never_released_is_not_waited_for_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "_LOCK_TIMEOUT_S", 0.0)
    with tier_in(tmp_path)._usage_file(), pytest.raises(TimeoutError, match="locked"):
        tier_in(tmp_path).put(NAMES[0], RECORD)


def test_clearing_spares_other_models_and_holds_though_no_file_is_removed(tmp_path, monkeypatch):
    own, sharer, other = (tier_in(tmp_path, 6, fingerprint) for fingerprint in "aab")
    for name in NAMES[:3]:
        sharer.put(name, RECORD)
    other.put(NAMES[0], RECORD)
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)  # as if it were killed there
    own.clear()
    assert not any(map(sharer.has, NAMES)) and other.has(NAMES[0])
    for name in NAMES[3:6]:
        sharer.put(name, RECORD)
    assert len(files_in(tmp_path)) <= 6 and other.has(NAMES[0])


def test_the_directories_of_models_that_have_aged_out_are_removed(tmp_path):
    tier_in(tmp_path, fingerprint="old").put(NAMES[0], RECORD)
    [directory], tier = tmp_path.glob("*/[!nu]*"), tier_in(tmp_path, records=3)
    for name in NAMES[:4]:
        tier.put(name, RECORD)
    os.utime(directory, (0, 0))
    for name in NAMES[4:8]:
        tier.put(name, RECORD)
    assert not directory.exists()


def test_a_file_of_another_user_is_not_read(tmp_path, monkeypatch):
    (tier := tier_in(tmp_path)).put(NAMES[0], RECORD)
    assert len(tier.fetch(NAMES[:1])[0]) == BLOCK
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert len(tier.fetch(NAMES[:1])[0]) == 0
