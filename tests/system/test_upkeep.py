"""Retention and backups on a real site."""

import shutil

from tests.support.pictures import picture
from tests.support.sites import EVIDENCE, evidence_of, files_in, spool_route, trigger_route
from tests.support.waiting import eventually

SECOND = 1 / 86400


def test_retention_removes_what_has_had_its_time_and_nothing_runs_twice(site):
    staging = site.directory / "state" / "staging"
    routes = [
        spool_route(completion={"archiveDir": "done/line", "onCollision": "fail"}),
        spool_route("kept", completion={}),
        trigger_route(),
    ]
    site.configure(routes).start()
    kept = site.drop("stays.png", picture(seed=1), "kept")
    site.drop("old.png", picture(seed=2))
    site.drop("edited.png", picture(seed=3))
    triggered = site.client.infer("adhoc", picture(seed=4))
    site.wait_for_state("COMPLETED", 4)
    (site.done() / "edited.png").write_bytes(b"an operator's own")
    archived, kept_evidence = files_in(site.done()), evidence_of(kept)
    site.stop()

    retention = {"ledgerDays": SECOND, "stagingDays": SECOND}
    site.configure(routes, retention=retention).start()
    eventually(lambda: site.client.get_queue().counts == {"COMPLETED": 1})
    assert files_in(staging) == []
    assert files_in(site.done()) == archived
    assert site.client.rescan().discovered == 0
    assert [result["routeId"] for result in site.results()] == ["kept"]
    assert evidence_of(kept) == kept_evidence

    # The ledger has forgotten the archived sidecar, which must still not count as a stranger's.
    site.configure(routes, retention=retention | {"ledgerDays": 1})
    site.client.reload()
    site.drop("old.png", picture(seed=2))
    site.drop("new.png", picture(seed=5))
    site.wait_for_state("COMPLETED", 2, "line")
    assert site.client.infer("adhoc", picture(seed=4)).inference_id == triggered.inference_id

    first_time = f"old.png.{evidence_of(site.done() / 'old.png')['inferenceId']}{EVIDENCE}"
    site.configure(routes, retention=retention | {"archiveDays": SECOND})
    site.client.reload()
    eventually(lambda: site.client.get_queue().counts == {"COMPLETED": 1})
    edited = [name for name in archived if name.startswith("edited")]
    assert files_in(site.done()) == [*edited, first_time]
    assert files_in(site.spool("kept")) == ["stays.png", "stays.png.done", "stays.png" + EVIDENCE]


def test_a_backup_of_a_running_site_restores_to_a_working_one(site):
    site.configure().start()
    site.drop("done.png", picture(seed=1))
    site.wait_for_state("COMPLETED")
    site.client.pause()
    site.drop("queued.png", picture(seed=2))
    site.wait_for_state("READY")
    (queued,) = site.client.get_queue().jobs
    backup = site.directory / "copie de sûreté.db"
    site.client.backup(backup)
    before, copied = site.results(), backup.read_bytes()
    assert "OUTPUT_EXISTS" in site.command("backup", backup, expect=2).stderr
    assert backup.read_bytes() == copied
    site.kill()

    site.command("backup", site.directory / "while-down.db")
    assert (site.directory / "while-down.db").stat().st_size == len(copied)

    shutil.rmtree(site.directory / "state")
    (site.directory / "state").mkdir()
    shutil.copy(backup, site.directory / "state" / "ledger.db")
    site.run_until_idle()
    *earlier, latest = site.results()
    assert earlier == before
    assert latest["inferenceId"] == queued.inference_id
    assert evidence_of(site.done() / "queued.png")["result"]["decision"]["outcome"] == "CLEAR"
    assert files_in(site.spool()) == []
