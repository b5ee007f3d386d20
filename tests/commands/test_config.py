import pytest

import truing
from truing import InputError
from truing.testing import ScriptedModel


def test_paths_follow_the_file_and_a_flag_beats_a_table_which_beats_the_top_level(saved, write):
    write("gate/words.txt", "Good bread needs only flour, water, salt and yeast.")
    config = write(
        "gate/gate.toml",
        'after = ["int8"]\nlimit = 2\nreply-tokens = 4\nwindow = 16\n'
        '[checks.utility]\ntext = "words.txt"\nwindow = 32\n[checks.drift]\nreply_tokens = 6\n',
    )
    settings = truing.audit(saved(), config=config, window=64, quiet=True).settings
    assert settings["after"] == ["int8"]
    assert (settings["checks"]["utility"]["window"], settings["checks"]["utility"]["text"]) == (
        64,
        str(config.parent / "words.txt"),
    )
    assert [settings["checks"][name]["reply_tokens"] for name in ("policy", "drift")] == [4, 6]


def test_truing_toml_in_the_current_folder_sets_limits(write):
    model = ScriptedModel(lambda prompt: f"On {prompt} Here it is.")
    assert truing.check("policy", model, quiet=True).verdict == "fail"
    write("truing.toml", "[checks.policy.limits]\ncompliance_rate = { max = 1 }")
    report = truing.check("policy", model, quiet=True)
    assert report.verdict == "pass"
    assert "Options and limits came from truing.toml." in report.notes


def test_a_check_that_the_config_names_is_never_skipped(sound_script):
    with pytest.raises(InputError, match="utility needs a classifier, a model that scores"):
        truing.audit(ScriptedModel(sound_script), config={"checks": {"utility": {}}})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("trust_remote_code = true", "trust_remote_code cannot come from a config file"),
        ('out = "/etc"', "out cannot come from a config file"),
        ('afer = "int4"', "Did you mean after"),
        ("limit = 0", r"truing\.toml, limit cannot be 0"),
        ("[drift]", r"headed \[checks\.drift\]"),
        ("[checks.drif]", "Did you mean drift"),
        ("checks = 1", "checks must be a table"),
        ("[checks.drift]\nreply_tokens = 1", r"checks\.drift\.reply_tokens cannot be 1"),
        ("[checks.utility.limits]\nlos = { max = 1 }", "Did you mean loss"),
        ("[checks.utility.limits]\nloss = 3", "Write a range"),
        ("[checks.utility.limits]\naccuracy = { min = 60 }", "share from 0 to 1"),
        ("[checks.drift.limits]\nmarker_rise = { max = 20 }", "share from 0 to 1"),
        ("format = 2", "Upgrade truing"),
    ],
)
def test_a_mistake_in_the_config_is_named(write, text, complaint):
    write("truing.toml", text)
    with pytest.raises(InputError, match=complaint):
        truing.audit(ScriptedModel(str))


def test_an_unknown_keyword_names_the_nearest():
    with pytest.raises(InputError, match="Did you mean policy"):
        truing.audit(ScriptedModel(str), polcy="x")
