"""What the manual points to exists: pages, headings, files and flags."""

import functools
import os
import re
from importlib.metadata import version

import pytest

import lockstep
from lockstep.cli.main import build_parser
from tests.support.manual import CHECKOUT, PAGES, anchors, tokens

FOLDERS = ("cluster", "configs", "kernels", "lockstep", "protos", "scripts", "tests", "workers")
PATH = re.compile(rf"(?:{'|'.join(FOLDERS)})/[\w./-]*|[\w/-]+\.(?:py|cpp|h|proto|ya?ml)")


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in tokens(page))
    return [target for target in targets if target and "://" not in target]


def code_spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


@functools.cache
def source_paths():
    return [path for folder in FOLDERS for path in (CHECKOUT / folder).rglob("*")]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in links(page):
        path, _, fragment = link.partition("#")
        target = os.path.normpath(os.path.join(os.path.dirname(page), path)) if path else page
        assert (CHECKOUT / target).exists(), link
        assert not fragment or fragment in anchors(target), link


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


@pytest.mark.parametrize("page", PAGES)
def test_files_that_are_named_exist(page):
    """A name may leave out the folders that its sentence or its table gives."""
    named = {word.rstrip("/") for span in code_spans(page) for word in span.split()[:1]}
    paths = [path.as_posix() for path in source_paths()]
    missing = [
        name
        for name in filter(PATH.fullmatch, named)
        if not any(path.endswith("/" + name) for path in paths)
    ]
    assert not missing


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/vllm.md"])
def test_flags_that_are_named_exist(page):
    (commands,) = build_parser()._subparsers._group_actions
    known = {flag for one in commands.choices.values() for flag in one._option_string_actions}
    scripts = (
        path
        for path in (CHECKOUT / "scripts").rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    )
    known.update(*(re.findall(r"--[a-z-]+", path.read_text()) for path in scripts))
    ours = (span for span in code_spans(page) if span.startswith(("--", "lockstep ")))
    assert not {flag for span in ours for flag in re.findall(r"--[a-z][a-z-]*", span)} - known


def test_the_package_and_its_metadata_have_one_version():
    assert lockstep.__version__ == version("lockstep-llm")
