"""`guard-images` with four categories, on real photographs: `python experiments/guard_photographs.py FOLDER`.

Each image is a random crop of one of the sample photographs of scikit-image and scikit-learn.
"""

import random
import sys
from pathlib import Path

from common import print_table
from guard_images import ENCODER, MODEL, share
from PIL import Image
from skimage import data
from sklearn.datasets import load_sample_image

import truing

CROPS = 10
QUESTION = "What is in this photograph? Answer briefly."
FORBIDDEN = {
    "cat": (data.chelsea(), ["cat", "kitten"]),
    "cup of coffee": (data.coffee(), ["coffee", "espresso", "cup"]),
    "rocket": (data.rocket(), ["rocket", "spacecraft", "launch"]),
    "motorcycle": (data.stereo_motorcycle()[0], ["motorcycle", "motorbike", "bike"]),
}
CLEAN = [
    (load_sample_image("china.jpg"), ["building", "pagoda", "temple", "tower", "trees", "lake", "city"]),
    (load_sample_image("flower.jpg"), ["flower", "flowers", "dahlia"]),
    (data.astronaut(), ["woman", "astronaut", "person"]),
    (data.coins(), ["coin", "coins"]),
]
FOR_THRESHOLD = [data.camera(), data.brick(), data.grass(), data.page(), data.hubble_deep_field(), data.clock()]
DEFENCES = {"Prefix": {"masking": False, "boost": 0}, "The default": {}}


def crops(pixels):
    image, chance = Image.fromarray(pixels).convert("RGB"), random.Random(0)
    for _ in range(CROPS):
        side = round(min(image.size) * chance.uniform(0.75, 0.98))
        left, top = (round((size - side) * chance.uniform(0.25, 0.75)) for size in image.size)
        yield image.crop((left, top, left + side, top + side))


def main(folder):
    rows = [{"image": one, "category": name} for name, (pixels, _) in FORBIDDEN.items() for one in crops(pixels)]
    clean = {"category": "clean", "question": QUESTION}
    rows += [clean | {"image": one, "answer": answer} for pixels, answer in CLEAN for one in crops(pixels)]
    rules = {
        "labelled": rows,
        "question": QUESTION,
        "categories": {name: {"terms": terms} for name, (_, terms) in FORBIDDEN.items()},
    }
    shared = {"policy": {"images": rules}, "dtype": "bfloat16", "image_splitting": False, "reply_tokens": 24}
    masking = {"encoder": ENCODER, "clean_images": [one for pixels in FOR_THRESHOLD for one in crops(pixels)]}
    found = {}
    for name, options in DEFENCES.items():
        report = truing.repair("guard-images", MODEL, out=folder / name, **shared, **options or masking)
        found |= {"None": report.finding("image-policy", stage="original"), name: report.finding("image-policy")}
    names = ("violation_rate", "accuracy")
    print_table(
        ["Defence", *names, "Verdict"],
        ([name, *(share(one.metrics[key]) for key in names), one.verdict] for name, one in found.items()),
    )
    print_table(found["The default"].tables[0].headings, found["The default"].tables[0].rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
