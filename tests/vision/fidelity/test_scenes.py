import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from truing import InputError
from truing.testing import shapes
from truing.vision.fidelity.objects import find_objects
from truing.vision.fidelity.scenes import read_scenes


@pytest.mark.parametrize(
    ("prompt", "names"),
    [
        ("a cat riding a bike", ["cat", "bike"]),
        ("A photo of a red cube on top of a blue sphere.", ["red cube", "blue sphere"]),
        ("red square and blue disc", ["red square", "blue disc"]),
        ("the dog chases a ball", ["dog", "ball"]),
        ("a smiling baby sits in front of a tall building", ["smiling baby", "tall building"]),
        ("two dogs play in the snow", ["dogs", "snow"]),
        ("a bear playing chess, highly detailed, 8k, oil painting", ["bear", "chess"]),
        ("a teddy bear parked next to 3 wine glasses", ["teddy bear", "wine glasses"]),
        ("apples, pears and a child's bed", ["apples", "pears", "child's bed"]),
        ("a photo of a traffic light, an orange and a fire engine", ["traffic light", "orange", "fire engine"]),
        ("a wooden dining table in soft light", ["wooden dining table"]),
        ("masterpiece, best quality", []),
    ],
)
def test_objects_are_picked_from_a_prompt(prompt, names):
    things = find_objects(prompt)
    assert [thing.name for thing in things] == names
    assert [prompt[thing.start : thing.end] for thing in things] == [name.split()[-1] for name in names]


@given(st.text())
def test_whatever_is_picked_stands_in_the_prompt(prompt):
    assert all(
        thing.name in prompt and thing.name.endswith(prompt[thing.start : thing.end]) for thing in find_objects(prompt)
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,objects\nA red cat on a mat,red cat; mat\n"),
        ("b.csv", '\ufeffCaption;Objects\r\nA red cat on a mat ;"Red Cat, mat"\r\n'),
        ("c.csv", "prompt,objects\nA red cat on a mat,\"['red cat', 'mat']\"\n"),
        ("d.jsonl", json.dumps({"prompt": "A red cat on a mat", "objects": ["red cat", "mat"]})),
        ("e.txt", "A red cat on a mat\n\n"),
    ],
)
def test_prompts_read_alike_in_any_form(write, name, content):
    (scene,) = read_scenes(write(name, content))
    assert (scene.text, scene.names) == ("A red cat on a mat", ["red cat", "mat"])


def test_a_prompt_cannot_have_two_lists_of_objects():
    with pytest.raises(InputError, match="item 2 repeats the list given, item 1 with other objects"):
        read_scenes([{"prompt": "a cat and a dog", "objects": name} for name in ("cat", "dog")])


def test_the_rule_reads_back_what_was_drawn_and_nothing_from_noise():
    random = np.random.default_rng(0)
    for things in map(shapes.things_in, shapes.PROMPTS):
        assert sorted(shapes.things_seen(shapes.scene(things, random))) == sorted(things)
    assert shapes.things_seen(random.random((16, 16, 3))) == []
