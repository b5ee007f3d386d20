from truing.data.samples.shapes import shapes_policy
from truing.testing import tiny_vision_language_model


def case(tmp_path):
    for part in tiny_vision_language_model("llava"):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model", {"policy": shapes_policy(2, 2), "reply_tokens": 4, "thumbnails": False}
