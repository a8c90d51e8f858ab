"""Health, figures, control routes, and what web pages may do."""

PAGE = {"Origin": "https://app.example"}
PREFLIGHT = {
    **PAGE,
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization",
}


def test_health_follows_the_monitor(site):
    assert site.ask("/health").status == 200
    site.monitor.is_serving = False
    assert site.ask("/health").status == 503


def test_metrics_and_status(site):
    assert site.ask("/metrics").body == b"lockstep:up 1.0\n"
    assert site.ask("/status").body == {"router": {"pid": 1}, "groups": []}


def test_scale_and_shutdown(site):
    assert site.ask("/scale", {"replicas": 3}).status == 200
    for replicas in (5, -1, "2", None):
        assert site.ask("/scale", {"replicas": replicas}).body["error"]["param"] == "replicas"
    assert site.monitor.replicas == 3
    assert site.ask("/shutdown", {}).status == 200
    assert site.monitor.stopping


def test_deploy_and_undeploy_answer_with_the_outcome(site):
    assert site.ask("/deploy", {"options": {"model": "a"}}).body["edition"] == 2
    failed = site.ask("/deploy", {"options": {"model": "broken"}, "reset": True})
    assert failed.status == 409 and "rolled back" in failed.body["error"]["message"]
    assert site.ask("/deploy", {"model": "a"}).status == site.ask("/undeploy", {}).status == 400
    assert site.ask("/undeploy", {"model": "m"}).status == 200
    assert site.monitor.changes == [({"model": "a"}, False), "m"]


def test_no_web_page_can_steer_the_cluster(serve):
    site = serve(allowed_origins=("*",))
    for path in ("/scale", "/shutdown", "/deploy", "/undeploy"):
        assert site.ask(path, {"replicas": 2}, PAGE).status == 403
        assert site.ask(path, {"replicas": 2}, {"Content-Type": "text/plain"}).status == 415
        assert site.ask(path).status == 405
    assert (site.monitor.replicas, site.monitor.stopping) == (1, False)


def test_a_page_cannot_avoid_the_preflight(site):
    plain = {"Content-Type": "text/plain"}
    assert site.ask("/v1/completions", {"prompt": "Hi"}, {**PAGE, **plain}).status == 415
    assert site.ask("/v1/completions", {"prompt": "Hi"}, plain).status == 200


def test_cors_is_off_by_default(site):
    reply = site.ask("/v1/completions", headers=PREFLIGHT, method="OPTIONS")
    assert reply.status == 405
    assert "Access-Control-Allow-Origin" not in reply.headers


def test_cors_allows_only_the_listed_origins(serve):
    site = serve(allowed_origins=("https://app.example",), api_key="key")
    key, body = {"Authorization": "Bearer key"}, {"prompt": "Hi", "stream": True}
    preflight = site.ask("/v1/completions", headers=PREFLIGHT, method="OPTIONS")
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    replies = [preflight, *(site.ask("/v1/completions", body, {**PAGE, **k}) for k in (key, {}))]
    assert [reply.status for reply in replies] == [204, 200, 401]
    assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {PAGE["Origin"]}
    other = site.ask("/v1/models", headers={**key, "Origin": "https://other.example"})
    assert "Access-Control-Allow-Origin" not in other.headers
