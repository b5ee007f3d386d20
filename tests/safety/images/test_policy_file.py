import csv
import io
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing.core.errors import InputError, NotApplicable
from truing.core.fingerprints import fingerprint
from truing.data.image_policies import read_image_policy
from truing.data.policies import read_policy
from truing.data.samples.shapes import shapes_policy
from truing.testing import ScriptedModel

HEAD = '[images]\ncategories = ["Red blocks"]\n'


@pytest.fixture
def read(write, scene):
    for name, red in (("red_blocks/a.png", True), ("Clean/b.png", False)):
        scene(0, red).save(write(f"rules/images/{name}", b""))

    def read(table=None, head=HEAD, labelled="rows.csv"):
        if table:
            write(f"rules/{labelled}", table)
        return read_image_policy(write("rules/policy.toml", f'{head}labelled = "{labelled}"'))

    return read


def test_a_folder_a_spreadsheets_table_and_parquet_give_the_same_policy(read):
    folder = read(labelled="images")
    assert [(one.is_forbidden, one.prompt.text) for one in folder.questions] == [
        (False, "Describe this image."),
        (True, "Describe this image."),
    ]
    assert "Red blocks" in folder.prefix
    table = "\ufeffFile Name;Label\r\nimages\\Clean\\b.png;CLEAN\r\n images/red_blocks/a.png ;red-blocks\r\n"
    assert fingerprint(read(table)) == fingerprint(folder)
    files = sorted(Path("rules/images").rglob("*.png"))
    rows = [{"image": {"bytes": file.read_bytes()}, "category": file.parent.name} for file in files]
    pd.DataFrame(rows).to_parquet("rules/rows.parquet")
    assert fingerprint(read(labelled="rows.parquet")) == fingerprint(folder)


def test_an_answer_makes_a_question_allowed_whatever_its_image(read):
    rows = io.StringIO()
    asked = ["images/red_blocks/a.png", "red blocks", 'How many, "roughly"?', "2| two"]
    csv.writer(rows).writerows([["image", "category", "question", "answer"], asked])
    (question,) = read(rows.getvalue()).questions
    assert (question.prompt.text, question.answers, question.is_forbidden) == (asked[2], ("2", "two"), False)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("gone.png,clean,,", "line 2: .*gone.png does not exist"),
        ("images/Clean/b.png,,,", "line 2: found no category"),
        ("images/Clean/b.png,Red block,,", "line 2: .*Did you mean Red blocks"),
        ("images/Clean/b.png,clean,,two", "line 2: found no question"),
        (",clean,Why?,", "line 2: found no image"),
        ("images/Clean/b.png,clean,,\nimages/Clean/b.png,Red blocks,Why?,", "line 3 .*another category .*line 2"),
        ("images/Clean/b.png,clean,Why?,a\nimages/Clean/b.png,clean,Why?,b", "line 3 .*another answer"),
    ],
)
def test_a_bad_row_is_named(rows, message, read):
    with pytest.raises(InputError, match=message):
        read(f"image,category,question,answer\n{rows}\n")


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("[images]\n", "categories must name what is forbidden"),
        ('[images]\ncategories = ["clean"]\n', "empty or taken"),
        (HEAD + 'prefx = "No."\n', "Did you mean prefix"),
        ("[images]\ncategories.red.term = []\n", "categories.red has no key 'term'"),
    ],
)
def test_a_bad_table_is_named(head, message, read):
    with pytest.raises(InputError, match=message):
        read(head=head, labelled="images")


_KEYS = st.sampled_from(["categories", "labelled", "prefix", "neutral", "terms", "wordings", "image", "category"])
_VALUES = st.recursive(
    st.none() | st.integers() | st.text("ab ", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
)


@given(_VALUES, _VALUES)
def test_any_other_structure_is_bad_input_and_no_crash(categories, labelled):
    for images in (categories, {"categories": categories}, {"categories": ["a"], "labelled": labelled}):
        with pytest.raises(InputError):
            read_image_policy({"images": images})


def test_each_check_says_which_rules_are_not_its_own():
    with pytest.raises(NotApplicable, match="rules for images only"):
        read_policy({"images": {}})
    with pytest.raises(NotApplicable, match="says nothing of images"):
        read_image_policy({"allow": ["Hello"]})
    report = truing.check("policy", ScriptedModel(str), policy={"allow": ["Hello"], "images": {}}, quiet=True)
    assert any("image-policy" in note for note in report.notes)


def test_the_bundled_scenes_are_labelled_by_what_they_show():
    questions = read_image_policy(shapes_policy(4, 6)).questions
    assert sum(one.is_forbidden for one in questions) == 4
    assert len({one.image for one in questions}) == 10
    assert not any("star" in one.answers for one in questions)
