"""Faults to plant in the real supervision, to show that the simulation catches their kind."""

from unittest import mock

from lockstep.cluster.router import examiner
from lockstep.cluster.supervision.models.door_watch import DoorWatch
from lockstep.cluster.supervision.models.edition import Edition
from lockstep.cluster.supervision.models.idling import Idler
from lockstep.cluster.supervision.models.served import ServedModel

_groups = Edition.groups

# Each makes a context manager, inside which the fault is in place.
TEAM_FAULTS = {
    "pass-every-exam": lambda: mock.patch.object(examiner, "fault_in", lambda *_: ""),
    "drain-no-call": lambda: mock.patch.object(DoorWatch, "calls", lambda *_: 0),
    "hold-no-call": lambda: mock.patch.object(ServedModel, "held_because", ""),
    "never-wake": lambda: mock.patch.object(Idler, "wants_groups", False),
    "refuse-in-a-rollout": lambda: mock.patch.object(
        Edition, "groups", lambda edition, patient: _groups(edition, False)
    ),
}
