"""What an operator sees of a real site: alarms, Prometheus and the Ray dashboard."""

import json
import re
from contextlib import closing
from urllib.error import HTTPError

import pytest

from clearline.site.endpoint import find_endpoint
from tests.support.pictures import picture
from tests.support.prometheus import Prometheus, alert_rules, dashboard_queries, get, program
from tests.support.sites import spool_route
from tests.support.waiting import eventually

GREEN, RED = (0, 255, 0), (255, 0, 0)
_CONDITION = re.compile(r" (?:(?:[<>]|==) [\d.]+|unless .*)$")


def alarms_of(site):
    return {(alarm.type, alarm.route) for alarm in site.client.status().alarms}


def test_prometheus_sees_a_site_and_every_query_of_the_dashboard_and_the_rules_has_data(site):
    program("prometheus")
    routes = [spool_route(), spool_route("held"), spool_route("quiet", expectInputEverySecs=1)]
    site.configure(routes).start(env={"RAY_metrics_report_interval_ms": "5000"})
    state = site.directory / "state"
    site.client.pause("held")
    site.drop("waits.png", picture(), "held")
    site.drop("first.png", picture(seed=1))
    eventually((state / "ray" / "prom_metrics_service_discovery.json").exists)

    with closing(Prometheus(site.directory / "prometheus", state)) as prometheus:
        eventually(lambda: prometheus.value("ray_clearline_jobs_succeeded_total") == 1)
        for seed in range(2, 8):
            site.drop(f"{seed}.png", picture(GREEN if seed % 2 else RED, seed=seed))
        site.drop("torn.png", picture()[:40])
        eventually(lambda: prometheus.value("sum(ray_clearline_results_total)") == 8)

        targets = [(labels["instance"], up) for labels, up in prometheus.query("up")]
        assert targets == [(f"127.0.0.1:{find_endpoint(state).metrics_port}", 1)]
        results = site.results()
        counted = prometheus.query("sum by (outcome) (ray_clearline_results_total)")
        assert {labels["outcome"]: count for labels, count in counted} == {
            outcome: sum(result["decision"]["outcome"] == outcome for result in results)
            for outcome in ("CLEAR", "HOLD", "FAIL")
        }
        total_secs = sum(result["timingsMs"]["total"] for result in results) / 1000
        summed = 'ray_clearline_stage_seconds_sum{stage="total"}'
        eventually(lambda: prometheus.value(summed) == pytest.approx(total_secs))
        assert prometheus.value('ray_clearline_route_queued{route="held"}') == 1

        firing = 'ALERTS{alertname="ClearlineAlarm", type="input-silent", route="quiet"}'
        ((labels, _),) = eventually(lambda: prometheus.query(firing))
        assert (labels["alertstate"], labels["severity"]) == ("firing", "warning")
        measured = [_CONDITION.sub("", rule) for rule in alert_rules().values()]
        queries = dashboard_queries("site") + measured
        assert [query for query in queries if not prometheus.query(query)] == []

        site.client.resume("held")
        eventually(lambda: prometheus.value('ray_clearline_route_queued{route="held"}') == 0)

    endpoint, token = find_endpoint(state), (state / "ray" / "token").read_text()
    listing = f"{endpoint.dashboard_url}/api/v0/actors?detail=true"
    actors = json.loads(get(listing, token))["data"]["result"]["result"]
    (cell,) = site.client.get_queue().scheduler.cells
    node = cell.cell_id.split("/")[0]
    names = {"site/scheduler", f"site/executor/{cell.cell_id}", f"site/source/{node}/spool"}
    assert names <= {actor["name"] for actor in actors if actor["name"] == actor["repr_name"]}
    for url in (listing, f"http://127.0.0.1:{endpoint.metrics_port}/metrics"):
        with pytest.raises(HTTPError, match="401"):
            get(url)


def test_alarms_come_and_go_with_their_causes_and_not_with_restarts(site):
    site.configure([spool_route(), spool_route("mount")]).start()
    for number in range(5):
        site.drop(f"{number}.png", picture())
    site.spool("mount").rename(site.directory / "away")
    ringing = {
        ("input-repeating", "line"),
        ("root-unreachable", "mount"),
        ("route-degraded", "mount"),
    }
    eventually(lambda: alarms_of(site) == ringing)
    site.wait_for_state("COMPLETED", 5)

    for process in site.actors("Source") + site.actors("Executor"):
        process.kill()
    site.drop("5.png", picture())
    site.wait_for_state("COMPLETED", 6)  # so both are back
    eventually(lambda: site.route_status().connected)
    assert alarms_of(site) == ringing
    assert "has cleared" not in site.log.read_text()

    (site.directory / "away").rename(site.spool("mount"))
    site.drop("different.png", picture(seed=1))
    eventually(lambda: not alarms_of(site))
    assert site.client.status().ready
