from truing.testing import tiny_image_text_model
from truing.testing.gratings import write_study


def case(tmp_path):
    for part in tiny_image_text_model():
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model", write_study(tmp_path, objects=1)
