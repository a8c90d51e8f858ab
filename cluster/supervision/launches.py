"""Waiting for new actors.

Ray starts only a few processes at a time, so one that is silent may only be waiting for its turn.
Its time limit therefore begins again whenever another comes up.
"""

from typing import Any

import ray

from lockstep.cluster.supervision.actors import answer
from lockstep.cluster.supervision.messages import SEE_RAY_LOGS

LAUNCH_TIMEOUT_S = 120.0
# A node may first have to install a job's packages, for which Ray itself allows this long.
_INSTALL_TIMEOUT_S = 600.0
_INSTALLERS = ("pip", "uv", "conda", "image_uri", "container")

_launches = 0  # of every model, since they all wait for the one Ray


async def launched(call: Any, who: str) -> Any:
    """The result of a quick call that is the first of a new process."""
    global _launches
    job = ray.get_runtime_context().runtime_env if ray.is_initialized() else {}
    timeout_s = LAUNCH_TIMEOUT_S + any(map(job.get, _INSTALLERS)) * _INSTALL_TIMEOUT_S
    why = f": Ray did not start its process. {SEE_RAY_LOGS}"
    result = await answer_of_new(call, who, timeout_s, why)
    _launches += 1
    return result


async def answer_of_new(call: Any, who: str, timeout_s: float, why: str = "") -> Any:
    """The result of a call to an actor whose process may not be up yet."""
    return await answer(call, who, timeout_s, why, progress=lambda: _launches)
