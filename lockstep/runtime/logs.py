"""Shows Lockstep's log on standard error, unless the program has set logging up itself."""

import logging
import os

from lockstep.protos.errors import ConfigError


def show_logs() -> None:
    """Log from `LOCKSTEP_LOGGING_LEVEL` up, which is INFO unless set."""
    logger = logging.getLogger("lockstep")
    level = os.environ.get("LOCKSTEP_LOGGING_LEVEL", "").upper()
    if level and not isinstance(logging.getLevelName(level), int):
        raise ConfigError(f"LOCKSTEP_LOGGING_LEVEL={level}: expected DEBUG, INFO, WARNING or ERROR")
    if level or logger.level == logging.NOTSET:
        logger.setLevel(level or logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False  # a later basicConfig() would print every line twice
