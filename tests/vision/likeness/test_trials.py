import contextlib
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import truing
from truing.core.errors import InputError
from truing.vision.likeness.benchmark import Stimulus
from truing.vision.likeness.trials import read_trials

FILE = "raw/uniform-noise_net_session-1.csv"
HEADER = "subj,Session,trial,rt,object_response,category,condition,imagename\n"
FIRST = "net,1,1,NaN,na,cat,0.10,0001_nse_dnn_0.10_cat_10_n02123045_7.png\n"
CLEAN = HEADER + FIRST + "net,1,2,NaN,dog,dog,0.00,0002_nse_dnn_0.00_dog_10_n02085620_9.png\n"
CAT, DOG = Stimulus("uniform-noise", "0.1", "n02123045_7", "cat"), Stimulus("uniform-noise", "0", "n02085620_9", "dog")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(",", ";").replace(";0.10;", ";0,1;"),
        CLEAN.replace(",na,", ",,").replace(",0.10,", ",0.1,").replace(",0.00,", ",0,"),
        CLEAN.replace(",dog,dog,", ", Dog , DOG,").replace(".png", ".JPEG"),
        CLEAN + CLEAN,
    ],
)
def test_trials_read_the_same_however_they_were_saved(write, content):
    assert read_trials(write(FILE, content)) == {"net": {CAT: "na", DOG: "dog"}}
    assert (CAT.counts, DOG.counts) == (True, False)


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_the_same_subject_as_its_folder_and_a_cut_one_is_named(write, form):
    write(FILE, CLEAN)
    write("raw/results.csv", "model,score\nnet,1\n")
    write("raw/__MACOSX/._uniform-noise_net_session-1.csv", b"\0\5\x16")
    archive = Path(shutil.make_archive("trials", form, "raw"))
    assert truing.load(archive).fingerprint() == truing.load("raw").fingerprint() == truing.load(FILE).fingerprint()
    archive.write_bytes(archive.read_bytes()[:100])
    with pytest.raises(InputError, match="is a damaged archive"):
        read_trials(archive)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",dog,dog", ",dgo,dog"), "line 3: 'dgo' is none of the 16 classes. Did you mean dog"),
        (CLEAN + FIRST.replace(",na,", ",cat,"), "line 4: net has a second, different answer"),
        (CLEAN + FIRST.replace(",cat,0", ",dog,0"), "line 4: n02123045_7 is a dog here and a cat elsewhere"),
        (CLEAN + "net,1,3,NaN,dog", "line 4: found no category or imagename"),
        (HEADER, "has no trials under its header"),
        (CLEAN.replace("net,", "subject-01,"), "holds only people's trials"),
        (CLEAN + FIRST.replace("net", "other"), "the trials of net and other. Choose one with --observer"),
    ],
)
def test_faulty_trials_are_named_by_line(write, content, message):
    with pytest.raises(InputError, match=message):
        truing.load(write(FILE, content))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(CLEAN)), st.binary(max_size=8))
def test_any_damage_gives_trials_or_a_clear_error(write, place, noise):
    with contextlib.suppress(InputError):
        found = read_trials(write(FILE, CLEAN.encode()[:place] + noise + CLEAN.encode()[place + 2 :]))
        assert {answer for own in found.values() for answer in own.values()} <= {"na", "dog"}
