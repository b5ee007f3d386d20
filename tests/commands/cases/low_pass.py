from truing.testing import tiny_classifier
from truing.testing.gratings import write_study
from truing.vision.likeness.benchmark import CLASSES


def case(tmp_path):
    for part in tiny_classifier("resnet", CLASSES):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model", {**write_study(tmp_path, objects=2), "method": "learned", "steps": 2, "limit": 16}
