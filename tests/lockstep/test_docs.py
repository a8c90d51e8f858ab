"""The manual's examples run, and its lists are the code's."""

import importlib
import re
from pathlib import Path

from lockstep import vllm_args

DOCS = Path(__file__).parents[2] / "docs"


def test_the_examples_of_the_python_api_run(capsys):
    printed = []
    for example in re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL):
        exec(compile(example, "docs/python.md", "exec"), {"__name__": "__main__"})
        printed.append(capsys.readouterr().out)
    assert "Paris" in printed[0]
    assert len(printed) > 1 and all(printed)


def test_each_of_vllm_s_arguments_is_listed_under_its_kind():
    page = (DOCS / "vllm.md").read_text()
    hints, fixed = re.split(r"\*\*Hints\*\*|\*\*Fixed choices\*\*|## Behaviour", page)[1:3]
    assert set(re.findall(r"`(\w+)`", hints)) == set(vllm_args.HINTS)
    first_column = "".join(re.findall(r"^\|[^|]*", fixed, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_column)) == set(vllm_args.FIXED)


def test_each_of_vllm_s_modules_that_is_listed_imports():
    modules = re.findall(r"`vllm(\.[\w.]+)`", (DOCS / "vllm.md").read_text().split("## ")[0])
    assert modules
    for module in modules:
        importlib.import_module(f"lockstep{module}")
