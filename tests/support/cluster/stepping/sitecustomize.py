"""With this folder on a server's PYTHONPATH, its engine takes only the steps that it is granted.

STEP_GATE names a file of two 64-bit integers: the steps granted, and the steps taken.
"""

import importlib.machinery
import mmap
import os
import sys


def _gate(engine_class):
    with open(os.environ["STEP_GATE"], "r+b") as file:
        counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    step = engine_class.step

    def gated_step(self):
        # After None, the engine's thread reads its orders and asks again.
        report = step(self) if counts[1] < counts[0] else None
        counts[1] += report is not None
        return report

    engine_class.step = gated_step


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _gate(module.Engine)


class _Finder:
    @staticmethod
    def find_spec(name, path, _target=None):
        if name != "lockstep.workers.engine.engine":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
