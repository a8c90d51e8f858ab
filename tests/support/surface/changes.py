"""The routes that deploy models and serve trainers: their fields, and the keys of their replies."""

from lockstep.cluster.doors.http import control, training
from tests.support.surface.traits import json_keys, struct_fields

_ADAPTER = {"lora_name": "a", "lora_path": "/a"}
# The struct of each route's body, and a body that it accepts.
_BODIES = {
    "/deploy": (control.DeployBody, None),  # Its reply is an entry of `/status`.
    "/undeploy": (control.UndeployBody, {"model": "m"}),
    "/init_weight_transfer_engine": (training.InitBody, {"init_info": {}}),
    "/update_weights": (training.UpdateBody, {"update_info": {"folder": "/w"}}),
    "/finish_weight_update": (training.FinishBody, {}),
    "/v1/load_lora_adapter": (training.AdapterBody, _ADAPTER),
    "/v1/unload_lora_adapter": (training.AdapterBody, _ADAPTER),
}
_OTHERS = {
    "POST /pause query": training.PauseQuery,
    "POST /sleep query": training.SleepQuery,
    "POST /update_weights folder": training.FolderInfo,
}


def listing(site):
    structs = {f"POST {path} body": kind for path, (kind, _) in _BODIES.items()} | _OTHERS
    found = {}
    for owner, kind in structs.items():
        found |= {owner: [], **struct_fields(owner, kind)}
    routes = [(each.method, each.path) for each in training.TrainingRoutes(None, True).routes()]
    for method, path in [*routes, ("POST", "/undeploy")]:
        reply = site.ask(path, _BODIES.get(path, (None, None))[1], method=method)
        assert reply.status == 200, reply
        found |= json_keys(f"{method} {path} reply", reply.body)
    return found
