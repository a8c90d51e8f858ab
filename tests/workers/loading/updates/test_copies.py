import os

from safetensors import safe_open

from lockstep.protos.training import TensorPiece
from lockstep.workers.loading.updates import shards
from lockstep.workers.loading.updates.copies import Copy, HostCopies, blocks_of


def test_another_host_gets_a_copy_at_the_same_path_and_its_last_holder_removes_it(tmp_path):
    first = Copy.new(tmp_path)
    (first.path / "a").write_bytes(b"weights")
    folder, blocks = str(first.path), list(blocks_of(str(first.path)))
    first.release()  # now this host lacks it, as another would
    ranks = HostCopies(), HostCopies()
    assert [rank.keep([folder]) for rank in ranks] == [[folder]] * 2
    for rank in ranks:
        for name, block in blocks:
            rank.append(folder, name, block)
        rank.complete(folder)
    assert list(blocks_of(folder)) == blocks and len(list(tmp_path.iterdir())) == 1
    assert ranks[0].keep([folder]) == ranks[0].keep([]) == [] and os.path.exists(folder)
    ranks[1].keep([])
    assert not list(tmp_path.iterdir())


def test_a_copy_that_nobody_holds_is_removed_with_the_next(tmp_path):
    held, left, foreign = Copy.new(tmp_path), tmp_path / "lockstep-copy-left", tmp_path / "other"
    for folder in (left, foreign):
        folder.mkdir()
    for folder in (held.path, left, foreign):
        os.utime(folder, (0, 0))
    Copy.new(tmp_path).release()
    assert set(tmp_path.iterdir()) == {held.path, foreign}
    assert held.path.stat().st_mode & 0o077 == 0
    held.release()


def test_the_library_reads_the_shards_however_long_their_headers(tmp_path):
    writer, names = shards.ShardWriter(tmp_path), [f"{n}é" * 250 for n in range(200)]
    for n, name in enumerate(names):
        for offset in (0, 1):
            writer.add(TensorPiece(name, "uint8", (2,), offset, bytes([n + offset])))
    writer.finish()
    found = {}
    for path in tmp_path.iterdir():
        with safe_open(path, "numpy") as file:
            found |= {name: file.get_tensor(name).tolist() for name in file.keys()}  # noqa: SIM118
    assert found == {name: [n, n + 1] for n, name in enumerate(names)}
    assert len(list(tmp_path.iterdir())) > 1
