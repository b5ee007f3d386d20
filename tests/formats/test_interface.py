import runpy
from pathlib import Path

INTERFACE = runpy.run_path(str(Path(__file__).with_name("interface.py")))


def test_no_released_name_has_gone():
    assert sorted(INTERFACE["recorded"]() - INTERFACE["current"]().keys()) == []


def test_the_docs_show_every_name_on_record():
    assert sorted(name for name in INTERFACE["recorded"]() if INTERFACE["current"]().get(name) is False) == []


def test_every_name_that_the_docs_show_is_on_record():
    new = sorted(INTERFACE["promised"]() - INTERFACE["recorded"]())
    assert new == [], "These will be permanent. If that is meant, run: python tests/formats/interface.py"


def test_internal_names_do_not_count_as_shown():
    internal = ["loader model", "python scope.add_secrets", "python truing.testing.community_graph(homophily)"]
    assert [INTERFACE["current"]()[name] for name in internal] == [False] * 3
