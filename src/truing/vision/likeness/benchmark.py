"""The conventions of the model-vs-human benchmark (Geirhos et al., 2021)."""

import re
from typing import NamedTuple

CONFLICT = "cue-conflict"
NO_ANSWER = "na"
WHOLE = ""
"""The condition of a data set that has only one."""

# Ranges of ImageNet-1k's outputs.
_OUTPUTS = {
    "airplane": "404",
    "bear": "294-297",
    "bicycle": "444 671",
    "bird": "8 10-16 18-20 22-24 80-83 87-96 98-100 127-133 135-145",
    "boat": "472 554 625 814 914",
    "bottle": "440 720 737 898 899 901 907",
    "car": "436 511 817",
    "cat": "281-286",
    "chair": "423 559 765 857",
    "clock": "409 530 892",
    "dog": "152-191 193-203 205-226 228-241 243-250 252-257 259 261-263 265-268",
    "elephant": "385 386",
    "keyboard": "508 878",
    "knife": "499",
    "oven": "766",
    "truck": "555 569 656 675 717 734 864 867",
}
CLASSES = tuple(_OUTPUTS)
IMAGENET_CLASSES = 1000
IMAGENET_OUTPUTS = [
    [output for span in spans.split() for output in range(int(span.split("-")[0]), int(span.split("-")[-1]) + 1)]
    for spans in _OUTPUTS.values()
]

_UNDIVIDED = (CONFLICT, "edge", "silhouette", "sketch", "stylized")
# The undistorted control, and the conditions in which people are right less than a fifth of the time.
_LEFT_OUT = {
    "colour": "cr",
    "contrast": "c100 c03 c01",
    "eidolonI": "1-10-10 64-10-10 128-10-10",
    "eidolonII": "1-3-10 32-3-10 64-3-10 128-3-10",
    "eidolonIII": "1-0-10 16-0-10 32-0-10 64-0-10 128-0-10",
    "false-colour": "true",
    "high-pass": "inf 0.55 0.45 0.4",
    "low-pass": "0 15 40",
    "phase-scrambling": "0 150 180",
    "power-equalisation": "0",
    "rotation": "0",
    "uniform-noise": "0 0.6 0.9",
}
DATA_SETS = (*_UNDIVIDED, *_LEFT_OUT)
# With the names that the texture-vs-shape repository gives to the same stimuli.
_SPELLINGS = {name.lower(): name for name in DATA_SETS} | {
    "edges": "edge",
    "filled-silhouettes": "silhouette",
    "style-transfer-preprocessed-512": CONFLICT,
}
_PAIR = re.compile(r"([a-z]+\d+)-([a-z]+)\d+")


class Stimulus(NamedTuple):
    data_set: str
    condition: str
    name: str
    category: str

    @property
    def id(self) -> str:
        return "/".join(filter(None, [self.data_set, self.condition, self.name]))

    @property
    def text(self) -> str:
        """The object shown. `bird3` recurs under many textures, as edges and as a silhouette."""
        pair = _PAIR.fullmatch(self.name)
        return pair[1] if pair else self.name

    @property
    def texture(self) -> str | None:
        """The texture's class, where that conflicts with the shape's."""
        pair = _PAIR.fullmatch(self.name) if self.data_set == CONFLICT else None
        return pair[2] if pair and pair[2] != self.category else None

    @property
    def counts(self) -> bool:
        return self.condition not in _LEFT_OUT.get(self.data_set, "").split()


def data_set_of(name: str) -> str:
    return _SPELLINGS.get(name.lower(), name)


def condition_of(data_set: str, text: str) -> str:
    """One spelling, since a spreadsheet turns 0.10 into 0.1 and true into TRUE."""
    text = text.lower()
    if data_set in _UNDIVIDED or text in ("nan", "na"):
        return WHOLE
    return f"{float(text.replace(',', '.')):g}" if re.fullmatch(r"\d+[.,]\d*", text) else text


def image_name(file_name: str) -> str:
    """Without the suffix, and without the trial's number, observer and condition that may precede it."""
    stem = re.sub(r"\.[A-Za-z]{3,4}$", "", re.split(r"[/\\]", file_name)[-1])
    fields = stem.split("_")
    has_prefix = len(fields) > 6 and fields[0].isdigit()
    return "_".join(fields[6:]) if has_prefix else stem


def is_person(observer: str) -> bool:
    return observer.lower().startswith("subject")
