import contextlib
import io
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truing.core.errors import InputError
from truing.data.arrays import array_names, read_arrays

ARRAYS = {"grid": np.arange(12.0).reshape(3, 4).T, "one": np.float32(0.5), "names": np.array(["é", "ab"])}


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_come_back_as_saved(tmp_path, save):
    path = tmp_path / "A.NPZ"
    path.write_bytes(saved(save, **ARRAYS))
    assert array_names(path) == set(ARRAYS)
    np.testing.assert_equal(read_arrays(path), ARRAYS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n", "is not an .npz archive"),
        (pickle.dumps([1]), "is a pickle"),
        (saved(np.save, np.zeros(3)), "holds one array"),
        (saved(np.savez, **ARRAYS)[:-30], "is cut short"),
        (saved(np.savez, ragged=np.array([[1], [2, 3]], dtype=object)), "array `ragged` holds Python objects"),
        (zipped("notes.txt", "text"), "no NumPy arrays"),
        (zipped("big.npy", saved(np.save, np.zeros(10**5))[:200]), "array `big` is damaged: its data is too short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named_for_what_it_is(tmp_path, content, message):
    path = tmp_path / "a.npz"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_arrays(path)


def test_what_cannot_be_read_has_no_names(tmp_path):
    (tmp_path / "text.npz").write_text("text")
    assert array_names(tmp_path) == array_names(tmp_path / "absent.npz") == array_names(tmp_path / "text.npz") == set()


@settings(max_examples=60)
@given(st.sampled_from([np.savez, np.savez_compressed]), st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_harmless(tmp_path_factory, save, where, change):
    content = bytearray(saved(save, grid=ARRAYS["grid"]))
    content[int(where * len(content))] ^= change
    path = tmp_path_factory.getbasetemp() / "changed.npz"
    path.write_bytes(content)
    with contextlib.suppress(InputError):
        np.testing.assert_equal(read_arrays(path), {"grid": ARRAYS["grid"]})
