from truing.testing import tiny_image_text_model, tiny_pipeline


def case(tmp_path):
    tiny_pipeline().save_pretrained(tmp_path / "pipeline")
    options = {"scorer": tiny_image_text_model(), "limit": 2, "sampling_steps": 2, "images_per_prompt": 1}
    return tmp_path / "pipeline", options
