import re
import sys
from pathlib import Path
from typing import ClassVar

import pytest

import truing
from truing.catalog import registry
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.plugins import Artefact, Repair, SubjectKind
from truing.testing import ScriptedModel
from truing.training.finetune import FinetuneStep
from truing.training.settings import Finetune

GUIDE = Path(__file__).parents[2] / "docs" / "extending.md"


@pytest.fixture(autouse=True)
def _fresh_registry():
    registry.cache_clear()
    yield
    registry.cache_clear()
    sys.modules.pop("brevity", None)


@pytest.fixture
def install(write, monkeypatch, tmp_path):
    def install(source):
        write("site/brevity.py", source)
        write("site/brevity-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: brevity\nVersion: 1\n")
        write("site/brevity-1.dist-info/entry_points.txt", "[truing]\nbrevity = brevity:Brevity\n")
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install


def test_the_guides_check_joins_by_entry_point_with_flags_config_and_reports(
    install, cli, write, assistant, sound_script
):
    install(re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1])
    prompts = write("prompts.txt", "\n".join(f"What is number {number}?" for number in range(40)))
    assert cli("check", "brevity", assistant(), "--prompts", prompts, "--after", "int8")[0] == 0
    assert cli("check", "brevity", assistant(), "--prompts", prompts, "--words", "1")[0] == 1
    model = ScriptedModel(sound_script)
    assert "brevity" in truing.audit(model, quiet=True).also_applies
    report = truing.audit(model, config={"checks": {"brevity": {"prompts": prompts}}}, quiet=True)
    assert (report.finding("brevity").verdict, "brevity" in report.also_applies) == ("pass", False)


def test_a_broken_plug_in_is_named_and_the_rest_works(install):
    install("raise ImportError('no such library')")
    with pytest.warns(UserWarning, match="brevity:Brevity was left out: no such library"):
        assert "drift" in [entry["name"] for entry in truing.available()]


class Tuning:
    work = Work()

    def __init__(self, settings, model, scope):
        self.step = FinetuneStep(
            Finetune(finetune_data=[settings.example], finetune_weights="all", finetune_rate=3e-3), None, model, scope
        )

    def write(self, model, staging, scratch):
        with model.editing("fine-tune") as copy:
            self.step.apply(copy, scratch)
        copy.save(staging / "model")
        return Artefact(path="model", loader="model", summary="Tuned.")


class FineTune(Repair):
    """Claims to lower the loss."""

    name = "fine-tune"
    implementation = Tuning
    improves: ClassVar = ("utility",)
    harm_limits: ClassVar = {}
    example: str


class Harmless(Repair):
    """Claims to leave the loss alone."""

    name = "harmless"
    implementation = Tuning
    preserves: ClassVar = ("utility",)
    example: str


@pytest.mark.parametrize(("repair", "says"), [(FineTune, "the repair did not work"), (Harmless, "limit: at most +10%")])
def test_verification_passes_a_repair_that_keeps_its_claim_and_fails_one_that_does_not(
    saved, repair, says, monkeypatch
):
    registry().add(repair)
    add = Scorecard.add  # The limit on a collapse is left out, since that would fail it by itself.
    monkeypatch.setattr(Scorecard, "add", lambda *given, collapse_limit=None, **named: add(*given, **named))
    options = {"text": [f"Good bread needs only flour and water, part {number}." for number in range(9)], "quiet": True}
    kept = truing.repair(repair.name, saved(), example="Good bread needs only flour and water.", out="kept", **options)
    assert kept.verdict == "pass"
    broken = truing.repair(repair.name, "kept", example="zz qq xx " * 9, out="broken", **options)
    assert broken.exit_code == 1
    assert says.lower() in broken.finding("utility").summary.lower()
    assert Path("broken/model/config.json").exists()


def test_a_plug_ins_kind_of_subject_is_asked_before_ours(write):
    class Ledgers(SubjectKind):
        """A CSV file of accounts."""

        name = "ledger"
        implementation = staticmethod(lambda settings, path: ScriptedModel(str, name="a ledger"))

        @classmethod
        def recognises(cls, target):
            return str(target).endswith(".ledger.csv")

    registry().add(Ledgers)
    assert truing.load(write("a.ledger.csv", "x,y\n1,2\n")).name == "a ledger"
    assert truing.load(write("a.csv", "x,y\n1,2\n")).kind == "table"
