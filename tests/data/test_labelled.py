import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

from truing import InputError
from truing.data.images import read_image
from truing.data.labelled import read_labelled

X, Y = np.array([[0.5, 1.0], [2.0, -3.25], [4.0, 1.5]]), np.array([0, 1, 1])
TEXTS = {"text": ["Très bon.", "Bad, really.", "2024"], "label": [1, 0, 1], "group": ["a", "b", "a"]}


def ids(source, *columns):
    return [row.id for row in read_labelled(source, *columns)]


def png(shade):
    file = io.BytesIO()
    Image.new("RGB", (4, 4), (shade, 0, 0)).save(file, "PNG")
    return file.getvalue()


def test_texts_are_the_same_rows_in_every_format(write):
    frame = pd.DataFrame(TEXTS)
    frame.to_parquet("rows.parquet")
    frame.to_excel("rows.xlsx", index=False)
    np.savez("rows.npz", **TEXTS)
    sources = [
        write(
            "rows.csv",
            ("Reviews\r\n\r\n" + frame.to_csv(sep=";", index=False).replace(";1;", ";1.0;")).encode("cp1252"),
        ),
        write("rows.jsonl", frame.to_json(orient="records", lines=True)),
        *map(Path, ("rows.parquet", "rows.xlsx", "rows.npz")),
        frame,
        (TEXTS["text"], TEXTS["label"]),
        list(zip(*TEXTS.values(), strict=True)),
    ]
    assert all(ids(source) == ids(TEXTS) for source in sources)
    assert [(row.input, row.label, row.record.cells["group"]) for row in read_labelled(sources[0])] == [
        (text, str(label), group) for text, label, group in zip(*TEXTS.values(), strict=True)
    ]


def test_numbers_are_the_same_rows_in_every_format(write):
    np.savez("unnamed.npz", X.astype(np.float32), Y)
    frame = pd.DataFrame({"x": X[:, 0], "y": X[:, 1], "name": list("abc"), "Label": Y})
    sources = [
        Path("unnamed.npz"),
        {"X": X, "y": np.eye(2)[Y]},
        (torch.tensor(X).bfloat16(), torch.tensor(Y)[:, None]),
        (frame[["x", "y"]], frame["Label"]),
        Subset(TensorDataset(torch.tensor(X), torch.tensor(Y)), range(3)),
        frame,
        write("indexed.csv", frame.to_csv()),
        write("german.csv", frame.to_csv(sep=";", decimal=",", index=False)),
        write("rows.json", json.dumps([{"features": list(x), "class": int(y)} for x, y in zip(X, Y, strict=True)])),
    ]
    for source in sources:
        assert ids(source) == ids((X, Y))
    assert ids(frame.assign(customer=[7, 8, 9]).rename(columns={"Label": "Paid"}), "paid", ["x", "y"]) == ids((X, Y))


@given(arrays(np.float32, (4, 2, 3), elements=st.floats(-9, 9, width=32)), st.permutations(range(4)))
def test_a_row_keeps_its_values_and_its_id_wherever_it_stands(values, order):
    labels = np.arange(4)
    rows = read_labelled((values[order], labels[order]))
    assert all(np.array_equal(row.input, values[int(row.label)]) for row in rows)
    assert [row.id for row in rows] == [ids((values, labels))[index] for index in order]


def test_images_are_the_same_rows_in_folders_lists_and_parquet(write):
    names = ["cat/tabby/1.png", "cat/2.PNG", "dog/3.png"]
    for shade, name in enumerate(names):
        write(f"pets/{name}", png(shade))
    write("pets/cat/._2.png", "litter")
    write("pets/README.md", "Pets.")
    listed = write("list.csv", "path,label\npets\\cat\\tabby\\1.png,cat\npets/cat/2.PNG,cat\npets/dog/3.png,dog\n")
    cells = [{"bytes": png(shade), "path": None} for shade in range(3)]
    pd.DataFrame({"img": cells, "label": ["cat", "cat", "dog"]}).to_parquet("pets.parquet")
    assert sorted(ids(Path("pets"))) == sorted(ids(listed)) == sorted(ids(Path("pets.parquet")))
    assert [row.record.cells["group"] for row in read_labelled(Path("pets"))] == ["", "tabby", ""]
    assert ids(Path("pets/dog")) == ids(listed)[2:]
    write("pets/metadata.csv", "file_name,label\ndog/3.png,dog\n")
    assert ids(Path("pets")) == ids(listed)[2:]


def test_an_image_is_turned_upright_and_sixteen_bits_are_scaled(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.new("RGB", (4, 2)).save("turned.jpg", exif=tags)
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save("deep.png")
    assert read_image(Path("turned.jpg"), "").open().size == (2, 4)
    assert read_image(Path("deep.png"), "").open(None).getpixel((0, 0)) == 128


def test_two_columns_of_text_are_a_pair():
    assert read_labelled([{"premise": "A.", "hypothesis": "B.", "label": 0}])[0].input == ("A.", "B.")
    assert read_labelled([{"q": "A.", "a": "B.", "ok": True}], "ok", ["q", "a"])[0].label == "1"


def test_bad_rows_are_named_by_place(write):
    np.savez("objects.npz", inputs=np.array([{}, {}]), labels=[0, 1])
    write("loose/cat/1.png", png(0))
    write("loose/2.png", png(1))
    write("phone/cat/1.png", png(0))
    for source, message in [
        (write("a.csv", "text,label\nGood,1\nBad,\n"), "a.csv, line 3: label is empty"),
        (write("b.csv", "text,stars\nGood,1\n"), "line 2: found no label among text, stars"),
        (write("c.csv", "review,label\nGood,1\n"), "Name the column with --inputs"),
        (write("d.csv", "image,label\ngone.png,1\n"), "d.csv, line 2: .*gone.png does not exist"),
        (write("e.csv", "a,b,label\n1,2,0\n3,,1\n"), "row 2: b is empty or no number"),
        (write("fake/cat/1.png", "text").parents[1], "1.png: this is no image"),
        (write("phone/cat/2.HEIC", b"ftypheic").parents[1], "2.HEIC: .* Save it as PNG or JPEG"),
        (write("f.csv", "image,label\nphone/cat/2.HEIC,1\n"), "2.HEIC: .* Save it as PNG or JPEG"),
        (write("torn.npz", b"PK\x03\x04"), "torn.npz is cut short"),
        (write("rows.pt", "x"), "is a pickle"),
        (Path("objects.npz"), "array `inputs` holds Python objects"),
        (Path("loose"), "2.png lies beside"),
        ((X, Y[:2]), "one entry for each row"),
        ((X[:0], Y[:0]), "no rows"),
        ((X * np.nan, Y), "item 1: .*finite number"),
        ((X, np.ones((3, 2))), "has several"),
        (DataLoader(TensorDataset(torch.tensor(X))), "Give its dataset"),
    ]:
        with pytest.raises(InputError, match=message):
            read_labelled(source)
    with pytest.raises(InputError, match="Did you mean group"):
        read_labelled(TEXTS, "grup")
