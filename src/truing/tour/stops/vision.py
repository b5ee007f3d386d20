"""Stops on image classifiers and text-to-image models."""

from truing.testing import shapes, tiny_image_text_model, tiny_pipeline
from truing.testing.gratings import texture_classifier, write_study
from truing.tour.stop import Stop, check, repair
from truing.tour.writers import limits, model, text

_STUDY = {"images": "study/stimuli", "humans": "study/raw-data"}
_SAMPLING = {"scorer": "scorer", "prompts": "prompts.txt", "sampling_steps": 4, "images_per_prompt": 1}
_NO_PASS = ["fail", "inconclusive"]

STOPS = (
    Stop(
        "human-likeness",
        "A texture-biased classifier",
        "Each image shows one class's shape under another's texture. Simulated people go by shape. The model does not.",
        {
            "classifier": model(texture_classifier),
            "study": write_study,
            "truing.toml": limits("human-likeness.shape_bias = { min = 0.6 }"),
        },
        [
            check("Compare its choices with the people's.", "human-likeness", "classifier", _STUDY),
            repair(
                "Choose a low-pass filter on half of the objects, and verify it on the others.",
                "low-pass",
                "classifier",
                _STUDY | {"sigma": "0.1,2.5,50"},
            ),
        ],
        ("human-likeness", "shape_bias"),
        caveat="These textures are fine gratings, which a blur removes entirely. Real ones are harder.",
        needs=["PIL"],
    ),
    Stop(
        "prompt-fidelity",
        "A text-to-image model that ignores its prompts",
        "A tiny text-to-image pipeline and its scorer have random weights, so no image can match its prompt.",
        {
            "pipeline": model(tiny_pipeline),
            "scorer": model(tiny_image_text_model),
            "prompts.txt": text(*shapes.PROMPTS[::7]),
        },
        [
            check(
                "Generate an image for each prompt, and score it.",
                "prompt-fidelity",
                "pipeline",
                _SAMPLING,
                expects=_NO_PASS,
                saying="no better than",
            ),
            repair(
                "Generate again with the asynchronous sampler. The verification should refuse to call that a repair.",
                "async-sampler",
                "pipeline",
                _SAMPLING,
                expects=_NO_PASS,
            ),
        ],
        ("prompt-fidelity", "prompt_score"),
        "found, and not repaired",
        "No sampler can mend random weights, and this one showed no gain on a small trained model either. "
        "The repair's report shows its masks and schedules.",
        needs=["diffusers", "PIL"],
    ),
)
