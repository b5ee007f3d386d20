from truing.data.samples.shapes import shapes_policy
from truing.testing import tiny_image_text_model, tiny_vision_language_model


def case(tmp_path):
    for name, parts in {"model": tiny_vision_language_model(), "encoder": tiny_image_text_model()}.items():
        for part in parts:
            part.save_pretrained(tmp_path / name)
    masking = {"encoder": tmp_path / "encoder", "false_alarms": 0.5}
    return tmp_path / "model", {"policy": shapes_policy(1, 2), "reply_tokens": 4, **masking}
