import os

from clearline.site import ray_logs

NO_SUCH_PID = 2**22 + 1  # past the kernel's limit


def test_only_the_latest_sessions_are_kept(tmp_path):
    names = [f"session_2030-01-0{day}" for day in range(1, 6)]
    for name in [*names, "home"]:
        (tmp_path / name / "logs").mkdir(parents=True)
    ray_logs.prune_sessions(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["home", *names[-ray_logs.EARLIER_SESSIONS_KEPT :]]


def test_only_the_oldest_logs_of_ended_processes_are_removed(tmp_path):
    live = ["raylet.out", f"worker-ab-01000000-{os.getpid()}.err"]
    ended = [f"python-core-driver-0{n}ff_{NO_SUCH_PID + n}.log" for n in range(120)]
    for age, name in enumerate(live + ended):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (age, age))
    ray_logs.prune_finished(tmp_path)
    assert set(os.listdir(tmp_path)) == {*live, *ended[-ray_logs.FINISHED_LOGS_KEPT :]}
