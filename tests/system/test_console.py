"""`clearline console` beside a real site, seen through Chromium."""

import subprocess

import httpx
import pytest

from tests.support import cli
from tests.support.browser import chromium, visiting
from tests.support.graphs import anomaly_bundle, detection_bundle
from tests.support.pictures import picture
from tests.support.sites import spool_route

expect = pytest.importorskip("playwright.sync_api").expect

NAMED_WITH_HTML = "<img src=x onerror=alert(1)>&amp;\"'é.png"
WAITING = "waiting for the site"
RED, GREEN = (255, 0, 0), (0, 255, 0)


@pytest.fixture
def console(site):
    """Its address. It starts before its site has."""
    detection_bundle(site.directory / "boxes")
    anomaly_bundle(site.directory / "heat")
    site.configure(
        [spool_route("line", "boxes"), spool_route("oven", "heat")],
        [{"id": "boxes", "uri": "boxes"}, {"id": "heat", "uri": "heat"}],
    )
    command = [*cli.COMMAND, "console", "--port", "0", "--site", site.file]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process.stdout.readline().strip()
            process.terminate()
            _, complaints = process.communicate(timeout=60)
            assert process.returncode == 0, complaints
            assert [line.partition(":")[0] for line in complaints.splitlines()] == [WAITING]
        finally:
            process.kill()


def test_an_operator_watches_a_site_start_work_die_and_return(site, console):
    site.drop("good.png", picture(GREEN, size=(90, 60)))
    site.drop(NAMED_WITH_HTML, picture(RED))
    site.drop("broken.png", b"<script>alert(2)</script>")
    site.drop("burnt.jpg", picture(RED, format="JPEG"), "oven")

    with chromium() as browser, visiting(browser, console) as page:
        headline = page.locator("#headline")
        expect(headline).to_have_text("The site is down")

        site.start()
        expect(headline).to_have_text("All is well: 2 routes running")
        expect(page.locator(".card")).to_have_count(4)
        sees_what_the_models_saw(page)
        filters_and_searches(page)
        reads_one_history(page, site)
        gets_only_judged_images(console, site)

        site.client.pause("oven")
        site.drop("waiting.png", picture(GREEN), "oven")
        expect(headline).to_have_text("1 of 2 routes needs attention")
        expect(page.locator(".route").first).to_contain_text("oven1 queued")
        expect(page.locator("#undecided")).to_have_text("1 job undecided")

        site.kill()
        expect(headline).to_have_text("The site is down")
        site.start()
        expect(headline).to_have_text("All is well: 2 routes running")
        page.locator("[name=text]").fill("")
        expect(page.locator(".card").first).to_contain_text("waiting.png")
        page.get_by_text("1 h", exact=True).click()
        expect(page.locator("#plots")).to_contain_text("2 clear · 1 hold · 2 fail")


def card(page, name):
    return page.locator(".card").filter(has=page.get_by_text(name, exact=True))


def sees_what_the_models_saw(page):
    box = card(page, "good.png").locator("rect.box")
    drawn = [float(box.get_attribute(name)) for name in ("x", "y", "width", "height")]
    assert drawn == pytest.approx([30, 0, 30, 60], abs=0.1)  # the green third
    expect(card(page, "burnt.jpg").locator("rect.heat")).to_be_visible()
    expect(card(page, "broken.png")).to_contain_text("No image: the file is not an image")
    expect(card(page, NAMED_WITH_HTML)).to_contain_text("FAIL1 red")
    expect(page.locator("#devices li")).to_have_count(2)


def filters_and_searches(page):
    names = page.locator(".card strong")
    page.locator("#filters").get_by_text("Clear").click()
    expect(names).to_have_text(["good.png"])
    page.locator("#filters").get_by_text("Fail").click()
    expect(names).to_have_count(2)
    page.locator(".route", has_text="oven").click()
    expect(names).to_have_text(["burnt.jpg"])
    page.get_by_label("Route", exact=True).select_option("")
    page.locator("#filters").get_by_text("All", exact=True).click()
    page.locator("[name=text]").fill("<IMG src")
    expect(names).to_have_text([NAMED_WITH_HTML])


def reads_one_history(page, site):
    site.wait_for_state("COMPLETED", 3)
    card(page, NAMED_WITH_HTML).click()
    job = page.locator("#job")
    expect(job.locator("h2")).to_have_text(f"FAIL {NAMED_WITH_HTML}")
    expect(job.locator("li")).to_contain_text(["admitted on route line", "decided FAIL", "ended"])
    expect(job).to_contain_text(str(site.done() / NAMED_WITH_HTML))
    expect(job.locator("svg text")).to_contain_text("red")
    page.keyboard.press("Escape")
    expect(job).to_be_hidden()


def gets_only_judged_images(console, site):
    def image(inference_id):
        address = f"{console}api/image?id={inference_id}"
        return httpx.get(address, trust_env=False, timeout=60)

    (burnt,) = site.client.results(route="oven")
    archived = site.done("oven") / "burnt.jpg"
    assert image(burnt.inference_id).headers["Content-Type"] == "image/jpeg"
    archived.write_bytes(picture(GREEN, format="JPEG"))
    assert image(burnt.inference_id).json()["code"] == "INPUT_CHANGED"
    archived.unlink()
    assert image(burnt.inference_id).json()["code"] == "INPUT_MISSING"
    assert image("burnt.jpg").json()["code"] == "NOT_FOUND"
