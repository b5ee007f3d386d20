"""How processes meet, with three threads standing in for them. commands/under_torchrun.py has real ones."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing import InputError
from truing.core import distributed, launch
from truing.core.evidence import Evidence
from truing.core.launch import RankInfo
from truing.core.runs import RunFolder
from truing.data.prompts import Prompt
from truing.testing import ScriptedServer

SIZE = 3
ITEMS = [SimpleNamespace(id=str(number)) for number in range(11)]


class Flaw(InputError):
    def __init__(self, says, advice):
        super().__init__(f"{says}. {advice}")
        self.advice = advice


def launched(work):
    """What `work()` returns or raises in each process."""
    barrier, messages, own = threading.Barrier(SIZE, timeout=120), [b""] * SIZE, threading.local()

    def all_gather(message):
        messages[own.link.rank_info.rank] = message
        barrier.wait()
        everyones = messages.copy()
        barrier.wait()
        return everyones

    def process(rank):
        own.link = SimpleNamespace(rank_info=RankInfo(rank, SIZE), all_gather=all_gather)
        with distributed.launched():
            return work()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(SIZE) as pool:
        patch.setattr(launch, "connect", lambda: nullcontext(own.link))
        return [job.exception() or job.result() for job in [pool.submit(process, rank) for rank in range(SIZE)]]


def raise_in(rank, error):
    if distributed.rank() == rank:
        raise error


@given(st.lists(st.integers(), max_size=8))
def test_work_that_is_shared_out_comes_back_whole_and_in_order(numbers):
    found = launched(lambda: distributed.map_sharded("doubling", numbers, lambda own: [2 * one for one in own]))
    assert found == [[2 * one for one in numbers]] * SIZE


@pytest.mark.parametrize("rank", range(SIZE))
@pytest.mark.parametrize("meetings", [0, 2])
def test_an_error_anywhere_reaches_the_others_wherever_they_wait(rank, meetings):
    def work():
        raise_in(rank, OSError(errno.ENOSPC, "No space left on device", "run/report.json"))
        for _ in range(meetings):
            with suppress(OSError):  # Going on must not wait for the one that has left.
                distributed.barrier("something else")

    assert [(error.errno, error.filename) for error in launched(work)] == [(errno.ENOSPC, "run/report.json")] * SIZE


def test_an_input_error_in_shared_work_can_be_caught_in_all_and_they_go_on():
    def work():
        try:
            distributed.all_gather("trying", lambda: raise_in(2, Flaw("It is flat", "Lower it.")))
        except Flaw as flaw:
            return distributed.all_gather("going on", lambda flaw=flaw: [str(flaw), flaw.advice])

    assert launched(work) == [[["It is flat. Lower it.", "Lower it."]] * SIZE] * SIZE


def test_processes_that_take_different_courses_are_stopped(tmp_path):
    def work():
        items = ITEMS[:: -1 if distributed.rank() == 1 else 1]
        Evidence(tmp_path, "x").collect("table", items, lambda batch: [{}] * len(batch), batch_size=2)

    assert all("fell out of step" in str(error) for error in launched(work))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("paid_from", "workers"), [(99, "00112200112"), (4, "00110000000")])
def test_batches_are_those_of_one_process_and_paid_ones_go_to_the_first(tmp_path, paid_from, workers):
    def measure(batch):
        if int(batch[0].id) >= paid_from and distributed.rank():
            raise distributed.MainProcessOnly
        return [{"by": distributed.rank(), "batch": batch[0].id}] * len(batch)

    def work():
        Evidence(tmp_path, "x").collect("table", ITEMS, measure, batch_size=2)
        return list(Evidence(tmp_path, "x").rows("table").values())

    rows = [{"id": str(at), "by": int(by), "batch": str(at - at % 2)} for at, by in enumerate(workers)]
    assert launched(work) == [rows] * SIZE


def test_searches_of_unlike_length_are_shared_and_each_step_is_stored_once(tmp_path):
    def steps(goals, stored):
        rows = ({"id": f"{goal.id}/{step}", "by": distributed.rank()} for goal in goals for step in range(int(goal.id)))
        return (row for row in rows if row["id"] not in stored)

    Evidence(tmp_path, "x").extend_for("steps", ITEMS[:3], steps)
    assert launched(lambda: Evidence(tmp_path, "x").extend_for("steps", ITEMS, steps)) == [None] * SIZE
    rows = Evidence(tmp_path, "x").rows("steps")
    assert len(rows) == len((tmp_path / "x.steps.jsonl").read_text().splitlines()) == sum(range(11))
    assert {row["by"] for row in rows.values()} == {0, 1, 2}


def test_calls_outside_a_batch_are_made_once_and_all_get_the_replies():
    with ScriptedServer(str.upper) as server:
        replies = launched(lambda: [one.text for one in truing.load(server.address).reply([Prompt.of("hello")], 8)])
    assert (replies, len(server.answered)) == ([["HELLO"]] * SIZE, 1)


def test_an_endpoint_is_paid_once_for_each_prompt_of_a_check(sound_script):
    with ScriptedServer(sound_script) as server:
        options = {"limit": 20, "concurrency": 1, "quiet": True}
        reports = launched(lambda: truing.check("policy", server.address, out="run", **options))
    assert [report.usage[0].calls for report in reports] == [len(server.answered)] * SIZE == [40] * SIZE


def test_a_folder_that_the_machines_do_not_share_is_refused(tmp_path):
    def work():
        with RunFolder(tmp_path / f"machine-{distributed.rank() // 2}").claimed({"seed": 0}):
            distributed.barrier("the work")

    assert all("Process 2 does not see the run" in str(error) for error in launched(work))


def test_only_a_whole_launch_counts_and_it_can_be_ignored(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert launch.rank_info() == RankInfo()
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(InputError, match="RANK=2, WORLD_SIZE=2"):
        launch.rank_info()
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert launch.rank_info() == RankInfo(2, 4)
    monkeypatch.setenv("TRUING_ALONE", "1")
    with launch.connect() as communicator:
        assert communicator is None
