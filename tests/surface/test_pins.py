"""The public surface is as it was pinned. end_to_end/test_main_job.py checks status and metrics."""

import re
from pathlib import Path

import pytest

import lockstep
from tests.support.surface import options, pins, proto, python
from tests.support.surface.parts import LISTINGS, OF_A_CLUSTER

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("part", LISTINGS)
def test_nothing_public_has_changed(part):
    pins.check(part, LISTINGS[part]())


@pytest.mark.parametrize("part", sorted(path.stem for path in pins.RELEASED.iterdir()))
def test_the_pins_keep_all_of_the_last_release(part):
    """A line that is edited by hand would otherwise hide a break."""
    assert not pins.compare(pins.read(part, pins.RELEASED), pins.read(part)).breaks


def test_every_pin_is_checked():
    assert {path.stem for path in pins.FOLDER.iterdir()} == {*LISTINGS, *OF_A_CLUSTER}


def test_no_public_signature_needs_an_internal_class():
    text = " ".join(trait for traits in python.listing().values() for trait in traits)
    standard = {"Any", "AsyncIterator", "Callable", "Enum", "Generator", "Iterable", "Mapping"}
    standard |= {"Exception", "OSError", "RuntimeError", "TimeoutError", "ValueError"}
    standard |= {"False", "None", "PathLike", "Self", "Sequence", "True", "UserWarning", "Warning"}
    assert set(re.findall(r"(?<![\w.'])[A-Z]\w+", text)) - standard <= set(lockstep.__all__)


def test_type_checkers_see_what_is_exported():
    source = Path(lockstep.__file__).read_text()
    assert sorted(re.findall(r"import (\w+) as \1", source)) == sorted(lockstep.__all__)


def test_the_manual_imports_only_what_is_public():
    public = {module.__name__: module.__all__ for module in python.public_modules()}
    pages = {ROOT / "README.md", *(ROOT / "docs").glob("*.md")}
    for page in pages - {ROOT / "docs" / "architecture.md"}:  # which is for contributors
        for module, names in re.findall(r"^from (lockstep\S*) import (.*)", page.read_text(), re.M):
            assert set(names.split(", ")) <= set(public.get(module, ())), f"{page.name}: {module}"


def test_the_manual_lists_every_option_and_variable():
    page = (ROOT / "docs" / "configuration.md").read_text()
    keys = [name.split() for name, traits in options.config().items() if "default" in str(traits)]
    names = {*options.environment(), *(words[1] for words in keys)}
    assert names <= set(re.findall(r"`(\w+)`", page))


def test_the_stubs_are_those_of_the_proto_file():
    text = re.sub(r"//.*", "", (ROOT / "protos" / "inference.proto").read_text())
    listing = proto.listing()
    numbered = [
        (name.split()[-1], traits[0].removeprefix("number "))
        for name, traits in listing.items()
        if traits and traits[0].startswith("number ") and "Entry " not in name
    ]
    assert sorted(re.findall(r"(\w+) = (\d+)", text)) == sorted(numbered)
    calls = {name.split()[-1] for name in listing if name.startswith("service ")}
    assert set(re.findall(r"rpc (\w+)", text)) == calls
