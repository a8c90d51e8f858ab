"""The lists in docs/vllm.md are the code's."""

import importlib
import re

from lockstep.options import vllm_args
from tests.support.manual import CHECKOUT

PAGE = (CHECKOUT / "docs/vllm.md").read_text()


def section(title):
    return PAGE.split(f"# {title}\n")[1].split("\n#")[0]


def test_each_hint_is_listed():
    assert set(re.findall(r"`(\w+)`", section("Hints"))) == set(vllm_args.HINTS)


def test_each_fixed_choice_is_listed():
    first_column = "".join(re.findall(r"^\|[^|]*", section("Fixed choices"), re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_column)) == set(vllm_args.FIXED)


def test_each_module_that_is_listed_imports():
    modules = re.findall(r"`vllm(\.[\w.]+)`", section("Moving from vLLM"))
    assert modules
    for module in modules:
        importlib.import_module(f"lockstep{module}")
