"""The launcher's settings for the Hugging Face hub, which a running Ray's nodes do not inherit."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

_NAMES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_OFFLINE")
_PATHS = ("_HOME", "_CACHE", "_PATH")


@dataclass(frozen=True)
class HubSettings:
    """They travel as an actor's argument: Ray's logs and dashboard would show a `runtime_env`."""

    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of_this_process(cls) -> "HubSettings":
        found = {name: value for name, value in os.environ.items() if name.startswith(_NAMES)}
        for name, value in found.items():
            if name.endswith(_PATHS) and value and value[0] not in "~$":
                found[name] = os.path.abspath(value)  # an actor has another working directory
        return cls(found)

    def apply(self) -> None:
        """Call this before `huggingface_hub` is imported, which is when it reads them."""
        os.environ.update(self.variables)
