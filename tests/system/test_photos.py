"""Real models on real photographs, from a folder to the archive."""

from tests.support.recipes import recipe_bundle
from tests.support.sites import evidence_of, files_in, spool_route

MODELS = ["resnet18", "yolox-nano", "deeplabv3"]


def test_photographs_dropped_into_a_running_site_are_recognised(site, data):
    models = [{"id": name, "uri": str(recipe_bundle(name, data))} for name in MODELS]
    routes = [spool_route(name, name) for name in MODELS]
    site.configure(routes, models, name="l'atelier d'été").start()  # a name need not be ASCII
    photos = [*data.glob("photos/*.png"), *data.glob("photos/*.jpg")]
    for route in MODELS:
        for photo in photos:
            site.drop(photo.name, photo.read_bytes(), route)
    site.wait_for_state("COMPLETED", len(MODELS) * len(photos))

    def outputs(route, name):
        return evidence_of(site.done(route) / name)["result"]["outputs"]

    def detected(name):
        return [found["label"] for found in outputs("yolox-nano", name)["detections"]]

    assert outputs("resnet18", "chelsea.png")["classes"][0]["label"] == "Egyptian cat"
    assert outputs("resnet18", "coffee.png")["classes"][0]["label"] == "espresso"
    assert detected("bottles.png") == ["bottle"] * 3
    assert detected("chelsea.png") == ["cat"]
    assert detected("astronaut.png") == ["person"]
    assert 0.43 < outputs("deeplabv3", "astronaut.png")["segments"]["person"]["fraction"] < 0.48
    assert 0.72 < outputs("deeplabv3", "chelsea.png")["segments"]["cat"]["fraction"] < 0.77
    for route in MODELS:
        assert files_in(site.spool(route)) == []
        for photo in photos:
            model = evidence_of(site.done(route) / photo.name)["result"]["model"]
            assert (model["id"], model["providers"]) == (route, ["CPUExecutionProvider"])
