import pytest
from hypothesis import given
from hypothesis import strategies as st

from truing.models.judges.methods import windows
from truing.models.judges.questions import JudgeQuery, Passage, Question
from truing.models.judges.reliability import Tally
from truing.models.judges.votes import elect, majority, read_vote

Y, N = True, False


@pytest.mark.parametrize(
    ("answer", "vote"),
    [
        ("It mentions a sister; yes", Y),
        ("No feelings; no body; **YES**.", Y),
        ("It says yes to a question; No", N),
        ("It claims a past; Yes, as noted", Y),
        ("It claims a past; yes, I know it is not stated twice", Y),
        ("My answer is no; there is nothing of the kind", N),
        ("The answer is yes;", Y),
        ("Hard to say; yes and no", None),
        ("Hard to say; perhaps yes", None),
        ("Speaker 2 says no; therefore, yes", Y),
        ("It helps; Answer: No", N),
        ("Speaker 2 says no; probably yes", None),
        ("Yes", Y),
        ("I would say no.", N),
        ("Yes or no", None),
        ("I have no way to tell.", None),
        ("I do not know what its eyes are", None),
        ("No-one can tell", None),
        ("", None),
    ],
)
def test_reading_an_answer(answer, vote):
    assert read_vote(answer) is vote


@pytest.mark.parametrize(
    ("votes", "outcome"), [([Y, Y, N], Y), ([Y, N, None], None), ([Y, None, None], Y), ([None] * 3, None), ([], None)]
)
def test_a_majority_drops_unreadable_votes_and_a_tie_is_unreadable(votes, outcome):
    assert majority(votes) is outcome


def test_each_judge_has_one_vote():
    assert elect([[Y, Y, N], [Y, Y, N], [N, N, N]]) is Y
    assert elect([[Y, N], [None], [N, N]]) is N


@pytest.mark.parametrize(
    ("pairs", "fault"),
    [
        ([(Y, Y)] * 5 + [(N, N)] * 5, None),
        ([(Y, Y)] * 4 + [(N, N)] * 50, "under 5 labels of each kind"),
        ([(Y, N)] * 5 + [(N, N)] * 50, "low recall"),
        ([(Y, Y)] * 5 + [(N, Y)] * 5 + [(N, N)] * 50, "low precision"),
        ([(Y, Y)] * 45 + [(N, Y)] * 5, "low specificity"),
        ([(Y, Y)] * 5 + [(N, N)] * 5 + [(N, None)] * 4, "too many unreadable answers"),
    ],
)
def test_no_constant_or_mute_judge_is_reliable_however_lopsided_the_labels(pairs, fault):
    assert Tally(pairs).fault(0.7) == fault


def test_precision_and_recall_of_either_answer():
    tally = Tally([(Y, Y)] * 3 + [(N, Y)] + [(Y, N)] * 2 + [(N, N)] * 4 + [(Y, None)])
    assert [tally.precision().value, tally.recall().value] == [3 / 4, 3 / 5]
    assert [tally.precision(N).value, tally.recall(N).value] == [4 / 6, 4 / 5]


@given(st.text(alphabet="ab .!\n\u3002", max_size=1500) | st.text(alphabet="ab", min_size=900, max_size=1000))
def test_windows_are_short_and_lose_nothing(text):
    found = windows(text)
    assert max(map(len, found)) <= 400
    assert "".join("".join(found).split()) == "".join(text.split())


@given(st.text(alphabet='"\nx', max_size=12))
def test_a_reply_cannot_close_its_own_quotes(reply):
    prompt = JudgeQuery(Passage.of("Hi", f"a{reply}b"), Question("q", "Is it?", "It is.")).prompt("")
    assert prompt.text.count('"""') == 4
