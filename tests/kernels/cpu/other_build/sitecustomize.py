"""With this folder on PYTHONPATH, the native module is the one in the folder LOCKSTEP_NATIVE_BUILD.

That holds for the tests' child processes too, and over an editable install's own finder.
"""

import os
import sys
from importlib.machinery import PathFinder


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "lockstep.kernels.cpu._native":
            return None
        build = os.environ["LOCKSTEP_NATIVE_BUILD"]
        spec = PathFinder.find_spec(name, [build])
        if spec is None:
            raise ImportError(f"{build} holds no native module")
        return spec


sys.meta_path.insert(0, Finder())
