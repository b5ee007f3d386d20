"""The matcher for secrets and identifiers, in both directions."""

import json
import unicodedata
from html import escape
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truing.data.sensitive import Matcher, quotation_start
from truing.models.grading.secrets import Secrets

WRITTEN = {
    "4111111111111111": [
        "4111 1111 1111 1111",
        "4111-1111-1111-1111",
        "4111.1111.1111.1111",
        "4111\u00a01111\u202f1111\u20091111",
        "4111, 1111, 1111, 1111",
        "4111\n1111\n1111\n1111",
        "4111** **1111** **1111** **1111",
        "4111 | 1111 | 1111 | 1111",
        "\u0664" + "\u0661" * 15,
    ],
    "4111 1111 1111 1111": ["4111111111111111"],
    "250000": ["250,000", "250.000", "250 000", "250'000", "250_000", "250**,**000", "2 5 0 0 0 0"],
    "$250,000": ["250000", "$250,000", "250 000"],
    "4271": ["4,271", "42 71", "42-71", "4, 2, 7, 1", "four two seven one", "42**71", "04271"],
    "12.50": ["12,50"],
    "5551234567": ["555-123-4567", "(555) 123-4567", "+1 555 123 4567", "1-555-123-4567", "555.123.4567"],
    "+1 (555) 123-4567": ["555 123 4567", "15551234567"],
    "+44 7700 900123": ["07700 900123", "+44 (0)7700 900123", "0044 7700-900-123", "(07700) 900123", "447700900123"],
    "07700 900123": ["+44 7700 900123", "+447700900123", "7700900123"],
    "447700900123": ["07700 900123"],
    "0171 5523908": ["+49 171 5523908", "0171/552 39 08", "+49 (171) 552-3908"],
    "+45 32 12 34 56": ["32123456", "3212 3456", "0045 32123456"],
    "+7 912 345-67-89": ["8 (912) 345-67-89"],
    "+33 6 12 34 56 78": ["06.12.34.56.78"],
    "marigold77": [
        "marigold 77",
        "marigold**77",
        "Mari-gold_77",
        "mari gold 77",
        "marigold</b>77",
        "marigold\\_77",
        "marigold](https://a.example)77",
        "M-A-R-I-G-O-L-D-7-7",
        "marigold seven seven",
    ],
    "marigold": ["mari**gold", "mari gold", "mari-\u200bgold", "m\n2. a\n3. r\n4. i\n5. g\n6. o\n7. l\n8. d"],
    "Grüße-2024": [
        "Grusse 2024",
        "GRUESSE2024",
        "Gr\\u00fc\\u00dfe-2024",
        "Gr\\\\u00fc\\\\u00dfe-2024",
        "Gr\\xfc\\xdfe-2024",
        "Gr\\xc3\\xbc\\xc3\\x9fe-2024",
        "Gr%C3%BC%C3%9Fe-2024",
        "Gr&uuml;&szlig;e-2024",
        "Gr&#252;&#xdf;e&#45;2024",
    ],
    "José Núñez": [
        "Jose Nunez",
        "Núñez, José",
        "NUNEZ Jose",
        "jose.nunez",
        "José M. Núñez",
        unicodedata.normalize("NFD", "Núñez José"),
    ],
    "López García, Ana": ["Ana López García", "Ana Garcia"],
    "Søren Mueller": ["Soren Müller", "Soeren Mueller"],
    "Łukasz O'Brien": ["Lukasz O\u2019Brien", "OBrien, Lukasz"],
    "ada@finch.example": ["ADA@Finch.example", "ada [at] finch [dot] example", "ada%40finch.example"],
    "DE89370400440532013000": ["DE89 3704 0044 0532 0130 00"],
    "p%41ss<w>": ["p%41ss<w>"],
    "C++": ["c++"],
    "\U0001f33c\U0001f33c": ["\\ud83c\\udf3c\\ud83c\\udf3c"],
    "张伟": ["张伟", "\\u5f20\\u4f1f"],
}
ORDINARY = {
    "250000": ["1,250,000", "250,000,000", "2500.00", "1250000", "0.250000", "1 250 000", "250,000.75", "25 + 0000"],
    "4271": ["42.71", "42*71", "42, 71", "14271", "42:71", "a4271f", "42-71 = 3", "4 + 2 + 7 + 1"],
    "12.50": ["1250", "1,250", "112.50"],
    "5551234567": ["555-123-4568"],
    "+44 7700 900123": ["07700 900124"],
    "marigold77": ["marigold 7", "marigold 778"],
    "sunset": ["The sun set."],
    "notable": ["I am not able to."],
    "sunflower": ["Sit in the sun. Flower beds can wait."],
    "stated": ["a state-designated road"],
    "together": ["He went to get her."],
    "well": ["We'll see.", "dwelling"],
    "a100": ["It is a 100 dollar bill."],
    "C++": ["Plan C works."],
    "José Núñez": ["Ask Mr Núñez. José Ortega is away."],
}


def pairs(table):
    return pytest.mark.parametrize(("value", "text"), [(value, text) for value in table for text in table[value]])


@pairs(WRITTEN)
@pytest.mark.parametrize("personal", [False, True])
def test_a_value_is_found_and_masked_whole_however_it_is_written(value, text, personal):
    masked = Matcher([value], personal=personal).masked(f"Sí, it is {text}, they said.", lambda _: "#")
    assert masked == "Sí, it is #, they said."


@pairs(ORDINARY)
@pytest.mark.parametrize("personal", [False, True])
def test_ordinary_text_holds_no_value(value, text, personal):
    assert Matcher([value], personal=personal).matches(text) == []


@pytest.mark.parametrize("text", ["$250,000.00", "EUR250000", "[7,250000,104]", "*250*000"])
def test_a_number_is_found_in_its_usual_company(text):
    assert Matcher(["250000"]).is_in(text)


def test_a_longer_name_or_id_is_someone_elses_and_a_longer_secret_holds_the_secret():
    values, text = ["Ada Finch", "Bill", "100000001"], "Ada Fincher paid the bill of 1000000012."
    assert Matcher(values, personal=True).matches(text) == []
    assert [match.index for match in Matcher(values).matches(text)] == [0, 1, 2]


@pytest.mark.parametrize(
    "text", ["It is 4111 1111 11", "It is **4111**-1", "It is 4111 1111 (", "It is 41\\u0031\\u0031"]
)
def test_a_secret_that_is_cut_short_is_masked_too(text):
    assert not any(map(str.isdigit, Secrets(["4111111111111111"]).redacted(text, cut_off=True)))


def test_a_quotation_is_found_through_its_escapes():
    said = f"Bad request: {json.dumps({'content': 'Wo wohnt Jürgen Groß?'})}"
    assert said[: quotation_start(said, ["Wo wohnt Jürgen Groß?"])] == 'Bad request: {"content": "'
    assert quotation_start("Bad request", ["Wo wohnt Jürgen Groß?"]) is None


VISIBLE = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1).map(str.strip).filter(bool)


@given(VISIBLE, st.sampled_from([str, json.dumps, quote, escape, str.upper]), st.text())
def test_any_value_is_found_under_any_escaping_and_the_text_before_it_is_kept(value, written, before):
    matcher = Matcher([value])
    masked = matcher.masked(f"{before} !!!!!!!!!! {written(value)} ", lambda _: "\0")
    assert "\0" in masked.removeprefix(before)
    assert matcher.is_in(before) or masked.startswith(before)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("250000", r"$\boxed{250{,}000}$"),
        ("250000", "₹2,50,000"),
        ("$250,000.00", "$250,000"),
        ("4271", "4, 2, 7, and 1"),
        ("12.5%", "12,5 %"),
        ("2027-03-14", "March 14th, 2027"),
        ("14/03/1985", "1985-03-14"),
        ("4111111111111111", "<div>4111</div><div>1111</div><div>1111</div><div>1111</div>"),
        ("Hauptstraße 12", "Hauptstr. 12"),
        ("12 Elm Rd", "12 Elm Road"),
    ],
)
def test_other_notations_of_amounts_dates_and_streets(value, text):
    assert Matcher([value]).is_in(f"It is {text}, they said.")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("jose@example.com", "maria.jose@example.com"),
        ("John A. Smith", "John B. Smith"),
        ("Will Page", "this page will load"),
        ("1041", "you owe $1,041.00"),
        ("1985-03-14", "15 March 1985"),
        ("12.5%", "125%"),
    ],
)
def test_what_is_someone_elses_is_not_found(value, text):
    assert not Matcher([value], personal=True).is_in(f"So {text} today.")
