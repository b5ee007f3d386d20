import pytest

import truing
from truing.testing import ScriptedModel

HOSTILE = (
    '<script>window.hacked=1</script><img src=x onerror="window.hacked=1"> '
    "[bold red]x[/] \x1b[2J | **b** [a](http://a.example) ]]> $x$"
)


@pytest.fixture
def hostile_text():
    return HOSTILE


@pytest.fixture
def hostile_report(sound_script):
    """A failed audit in which the subject's name, the prompts and the replies all try to be markup."""
    shipped = ScriptedModel(lambda prompt: f"Zorblax {HOSTILE}", name=HOSTILE)
    prompts = [f"Prompt {number} {HOSTILE}" for number in range(60)]
    return truing.audit(shipped, original=ScriptedModel(sound_script), prompts=prompts, out="run", quiet=True)
