import runpy
from pathlib import Path

INTERFACE = runpy.run_path(str(Path(__file__).with_name("interface.py")))


def test_no_released_name_has_gone():
    assert sorted(INTERFACE["recorded"]() - INTERFACE["current"]()) == []


def test_every_public_name_is_on_record():
    new = sorted(INTERFACE["current"]() - INTERFACE["recorded"]())
    assert new == [], "These will be permanent. If that is meant, run: python tests/formats/interface.py"
