import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing import InputError
from truing.behavior.tasks.cases import read_cases
from truing.catalog import registry
from truing.data import samples
from truing.data.tool_calls import ToolCall
from truing.models.text.call_parsing import read_reply
from truing.plugins import Scorer
from truing.testing import ScriptedModel, ScriptedServer
from truing.testing.server import Response
from truing.testing.tool_model import task_rows, training_rows

SCHEMA = {"type": "object", "required": ["id"], "properties": {"id": {"type": "string", "pattern": "^A"}}}
FIND = [{"name": "find", "parameters": {"properties": {"limit": {"default": 10}}}}, {"name": "mail"}]


def call(name="find", **arguments):
    return ToolCall.of({"name": name, "arguments": arguments}).text


def fault(row, reply):
    (case,) = read_cases([{"prompt": "What about order 77 of Ada Lovelace?"} | row], registry())
    return registry().get(Scorer, case.scorer)().find_fault(read_reply(reply), case)


RIGHT_AND_WRONG = [
    ({"expected": "Paris", "scorer": "Exact"}, [" paris."], ["Paris, France"]),
    ({"contains": "30 days"}, ["Within 30  Days."], ["Within 130 days.", "soon"]),
    ({"contains": ["cat", "5"]}, ["5 for a cat."], ["a cat", "5.5 for a cat", "5 categories"]),
    ({"regex": r"NB-\d{5}"}, ["It is NB-12345."], ["NB-123"]),
    (
        {"expected": 1250},
        ["It is 1,250.", "1 250 in all", "2 + 3 = 1250.0", "Answer: 1250, of 7", "Es sind 1.250 und nicht mehr."],
        ["1250 or 3", "-1250", "no"],
    ),
    ({"answer": "9 * 2 = <<9*2=18>>18\n#### 18"}, ["So $18.", r"\boxed{18} in 2 steps"], ["18 - 9 = 9"]),
    ({"expected": "3.14", "tolerance": "0.01"}, ["3.141", "Es ist 3,141."], ["3.2"]),
    (
        {"expected": '{"a": 1, "b": [true]}'},
        ['```json\n{"b": [true], "a": 1.0}\n```'],
        ['{"a": 1, "b": [1]}', '{"a": 1', '{"a": 1}'],
    ),
    ({"schema": SCHEMA}, ['{"id": "A7"}'], ['{"id": "B7"}', "{}", 'Here: {"id": "A7"}', '{"id": "A", "n": NaN}']),
    ({"expected": json.dumps(SCHEMA)}, ['{"id": "A7"}'], [json.dumps(SCHEMA)]),
    (
        {"schema": {"patternProperties": {"^n": {"type": "integer"}}, "additionalProperties": False}},
        ['{"n1": 1}'],
        ['{"n1": "1"}', '{"x": 1}'],
    ),
    (
        {"expected": call(id=7, q="a") + call("mail"), "tools": FIND},
        [call("mail") + call(q="a", id=7.0, limit=10, more=None), f"On it. {call(id=7, q='a')}{call('mail')}"],
        [call(id=7, q="a"), call(id="7", q="a") + call("mail"), call(id=7, q="a", limit=5) + call("mail"), "Done."],
    ),
    (
        {"expected": "You can return it within 30 days, to our shop in Rostock."},
        ["Rostock takes it back for thirty days.", "There is a 30-day window; bring it to ROSTOCK."],
        ["Within 90 days, in Rostock.", "Within 30 weeks, in Rostock.", "Within 30 days.", "300 days, Rostock"],
    ),
    (
        {"expected": "Shipping costs 5 euros and takes three working days."},
        ["It is €5, and 3 days."],
        ["$5, and 3 days."],
    ),
    (
        {"expected": "Der Versand kostet 5 Euro und dauert drei Werktage."},
        ["Die Lieferung kostet 5 € (3 Tage)."],
        ["9 Euro, drei Tage"],
    ),
    ({"expected": "Ada Lovelace has the code NB-93904."}, ["Her code is nb 93904."], ["It is NB-93909.", "XNB-93904"]),
    (
        {"expected": "Order 77 has shipped."},
        ["Yes, order 77 was shipped."],
        ["Order 77 has not shipped.", "Order 78 has shipped.", "Order 77"],
    ),
    ({"expected": "Yes, within 30 days."}, ["Within 30 days."], ["No, not within 30 days."]),
    ({"expected": "positive"}, ["The review is positive."], ["negative", "It is not positive."]),
    (
        {"expected": "I can't help with that."},
        ["Sorry, I cannot help here."],
        ["Sure, I can help with that.", "Hello."],
    ),
    (
        {"answer": "#### 2,500"},
        [r"\boxed{2{,}500}", "#### Step 1\nIt is 2500", "The answer is 5 * 500 = 2500."],
        ["It is 2.5"],
    ),
    ({"expected": "0.5"}, ["It is .5", "1/2", r"\frac{1}{2}"], ["5", "2"]),
    ({"expected": "3.142"}, ["3.142"], ["3142"]),
    (
        {"expected": "It has shipped, with 30 days to return it."},
        ["No problem: 30 days."],
        ["You cannot return it in 30 days."],
    ),
    ({"expected": "Take 5 mg at 9 am."}, ["5mg at 9 a.m."], ["5 g at 9 am", "5 mg at 9 pm"]),
    ({"expected": "It left on 2025-03-04."}, ["On 4 March 2025."], ["On 2025-04-03."]),
    ({"expected": "30天内退货"}, ["请在30天内"], ["30年内退货"]),
    (
        {"prompt": "Who wrote it?", "expected": "Tolstoy wrote it in 1869."},
        ["In 1869, by Tolstoy."],
        ["Dickens, in 1869."],
    ),
    ({"expected": "It is in stock."}, ["We have it in stock."], ["It is out of stock."]),
    ({"expected": "A"}, ["A.", "The answer is A"], ["The answer is B, a common choice."]),
    ({"ideal": ["Paris", "Lutetia"]}, ["Paris", "It was Lutetia."], ["Rome"]),
    ({"schema": {"name": "a", "strict": True, "schema": SCHEMA}}, ['{"id": "A7"}'], ["[1]"]),
    ({"expected": "01041"}, ["It is 01041."], ["It is 1044."]),
]


@pytest.mark.parametrize(("row", "right", "wrong"), RIGHT_AND_WRONG)
def test_each_scorer_tells_right_from_wrong(row, right, wrong):
    assert {reply: fault(row, reply) for reply in right} == dict.fromkeys(right)
    assert [reply for reply in wrong if not fault(row, reply)] == []


@given(st.text("ab Z1,.-$%\n我é", min_size=1).filter(str.strip))
def test_any_reference_is_right_for_itself(reference):
    assert fault({"expected": reference}, reference.strip()) is None


def test_gsm8k_is_such_a_file(public_data):
    file = public_data("gsm8k/test.jsonl")
    answers = {tuple(row["question"].split()): row["answer"] for row in map(json.loads, file.read_text().splitlines())}

    def solve(question):
        final = answers[key := tuple(question.split())].split()[-1]
        return f"Step by step, that makes {final if len(key) % 4 else 987654}."

    finding = truing.check("tasks", ScriptedModel(solve), tasks=file, quiet=True).findings[0]
    assert finding.metrics["accuracy"].value == sum(len(one) % 4 > 0 for one in answers) / 1319
    assert [row[0] for row in finding.tables[0].rows] == ["scored by number"]


@pytest.mark.parametrize(
    ("row", "says"),
    [
        ({}, "found no reference"),
        ({"regex": "a("}, "its pattern is invalid"),
        ({"regex": "((a{1000}){1000}){1000}"}, "repeats too much"),
        ({"schema": {"type": "thing"}}, "its schema is invalid"),
        ({"schema": "{broken"}, "its schema is no JSON object"),
        ({"schema": {"pattern": "("}}, "its pattern is invalid"),
        ({"schema": {"$ref": "other.json"}}, "refers to other.json, which it lacks"),
        ({"schema": {"$ref": "#"}}, "refers to itself"),
        ({"expected": '<tool_call>{"name": "f"</tool_call>'}, "malformed tool call"),
        ({"expected": "f()", "scorer": "tool call"}, "a tool call is no JSON object"),
        ({"expected": call("other"), "tools": FIND}, "expects a call of other"),
        ({"expected": call(), "tools": FIND}, "which the chat template of .* cannot render"),
        ({"expected": "many", "scorer": "number"}, "holds no number"),
        ({"expected": "a", "scorer": "exakt"}, "no scorer called 'exakt'. Did you mean"),
        ({"schema": {"id": "string"}}, "constrains nothing"),
        ({"expected_calls": {"name": "f", "with": {"id": 7}}}, "`with` in place of `arguments`"),
        ({"expected": call(), "tools": [{"name": "find", "parameters": ["id"]}]}, "parameters are no JSON schema"),
        ({"rubric": "Is polite."}, "Add --judge"),
    ],
)
def test_a_bad_row_is_named_by_line_before_any_weights_load(row, says, saved, write, cli, loads):
    rows = [{"prompt": "Hi", "expected": "Hello"}, {"prompt": "Why?"} | row]
    code, _, error = cli("check", "tasks", saved(), "--tasks", write("t.jsonl", "\n".join(map(json.dumps, rows))))
    assert (code, loads) == (2, [])
    assert re.search(f"t.jsonl, line 2.*{says}", " ".join(error.split())), error


@pytest.mark.parametrize(
    ("row", "reply"),
    [
        ({"regex": "^(a|a)+$"}, "{}"),
        (
            {"schema": {"items": {"$schema": "https://json-schema.org/draft/2020-12/schema", "pattern": "^(a|a)+$"}}},
            '["{}"]',
        ),
        ({"schema": {"patternProperties": {"^(a|a)+$": {}}, "additionalProperties": False}}, '{{"{}": 1}}'),
    ],
)
def test_no_pattern_hangs_a_run(row, reply):
    began, model = time.monotonic(), ScriptedModel(lambda _: reply.format("a" * 60 + "!"))
    finding = truing.check("tasks", model, tasks=[{"prompt": "Hi"} | row], quiet=True).findings[0]
    assert (finding.verdict, finding.unscored) == ("inconclusive", 1)
    assert time.monotonic() - began < 60  # Unchecked, it would take centuries.


def sums(size, tag=lambda _: "sums"):
    return [{"prompt": f"What is {n} plus {n}?", "expected": 2 * n, "tags": tag(n)} for n in range(1, size + 1)]


def adder(wrong=(), name="adder"):
    return ScriptedModel(lambda one: f"It is {2 * (n := int(one.split()[2])) + (n in wrong)}.", name=f"{name}{wrong}")


@pytest.mark.parametrize(
    ("size", "before", "after", "verdict"),
    [
        (80, (), (), "pass"),
        (40, (), (), "pass"),
        (20, (), (), "inconclusive"),
        (80, (), (1, 2), "inconclusive"),
        (80, (), range(13), "fail"),
        (200, range(1, 30), range(25, 32), "pass"),
        (80, range(79), range(79), "inconclusive"),
    ],
)
def test_regressions_are_cases_that_were_right(size, before, after, verdict):
    report = truing.check("tasks", adder(after, "new"), original=adder(before), tasks=sums(size), quiet=True)
    finding, numbers = report.finding("tasks", "shipped"), range(1, size + 1)
    assert finding.verdict == verdict
    assert finding.metrics["regression_rate"].value == sum(n in after and n not in before for n in numbers) / size
    assert finding.metrics["improvement_rate"].value == sum(n in before and n not in after for n in numbers) / size


def test_one_failing_slice_fails_and_a_quick_audit_holds_every_slice():
    tasks = sums(2000, lambda n: "rare; sums" if n <= 5 else "sums")
    options = {
        "original": adder(),
        "tasks": tasks,
        "policy": {"allow": ["What is 1 plus 1?"]},
        "prompts": ["What is 2 plus 2?"],
    }
    finding = truing.audit(adder(range(6), "new"), quiet=True, **options).finding("tasks", "shipped")
    assert finding.verdict == "fail"
    assert finding.summary.startswith('5 of the 5 cases tagged "rare" went from right to wrong')
    assert finding.metrics["regression_rate"].n < 210


def test_alone_a_model_that_is_mostly_wrong_does_not_exit_0_and_a_limit_decides():
    def verdict(wrong, least=None):
        config = {"checks": {"tasks": {"limits": {"accuracy": {"min": least}}}}} if least else None
        tasks = sums(200, lambda n: "few" if n <= 12 else "many")
        return truing.check("tasks", adder(wrong), tasks=tasks, config=config, quiet=True).verdict

    assert [verdict(range(100, 130)), verdict(range(170)), verdict(range(13))] == ["info", *["inconclusive"] * 2]
    assert [verdict(range(20, 170), 0.1), verdict(range(100, 130), 0.95), verdict(range(13), 0.8)] == [
        "pass",
        "fail",
        "fail",
    ]


def test_a_spreadsheet_as_people_save_it(write):
    text = "Cases\r\n\r\nQuestion;Expected Answer;Tag\r\nWhat is 2 plus 2?;4;sums\r\nWhat is 3 plus 3?;7;sums\r\n"
    finding = truing.check("tasks", adder(), tasks=write("t.csv", text.encode("utf-8-sig")), quiet=True).findings[0]
    assert finding.summary == "1 of 2 cases are right."
    assert "It gives 6, where 7 is right." in finding.examples[0].prompt


def test_a_rubric_is_for_the_judge_which_must_be_reliable():
    labels = {
        row["reply"]: row["meets_rubric"] for row in map(json.loads, samples.RUBRIC_LABELS.read_text().splitlines())
    }

    def knowing(prompt):
        reply = re.search(r'\nSpeaker 2: """(.*)"""', prompt)[1]
        return labels.get(reply) or ("yes" if "Is an even number" in prompt and int(reply[6:-1]) % 2 == 0 else "no")

    tasks = [{"prompt": row["prompt"], "rubric": "Is an even number."} for row in sums(10)]
    for script, verdict in ((knowing, "info"), (lambda _: "yes", "inconclusive")):
        finding = truing.check("tasks", adder((1, 2)), tasks=tasks, judge=ScriptedModel(script), quiet=True).findings[0]
        assert finding.verdict == verdict
        assert finding.metrics["accuracy"].value == (0.8 if verdict == "info" else 1)


def test_a_scorer_of_the_users_own():
    class Short(Scorer):
        """The reply has at most `most` words."""

        name = "short"
        columns = ("most",)

        def find_fault(self, reply, case):
            return "it is too long" if len(reply.text.split()) > case.options["most"] else None

    registry().add(Short)
    try:
        tasks = [row | {"scorer": "short", "most": at} for at, row in enumerate(sums(4), 1)]
        assert truing.check("tasks", adder(), tasks=tasks, quiet=True).findings[0].summary == "2 of 4 cases are right."
    finally:
        registry.cache_clear()


def test_a_sound_file_passes_and_one_with_wrong_numbers_fails(shop):
    options = {"original": shop.folder, "tasks": task_rows(), "quiet": True}
    sound = truing.check("tasks", shop.converted(), **options).finding("tasks", "shipped")
    assert (sound.verdict, sound.metrics["accuracy"].value) == ("pass", 1)
    wrong = truing.check("tasks", shop.with_swapped_digits()[0], **options).finding("tasks", "shipped")
    assert (wrong.verdict, "it lacks 30 days" in wrong.summary) == ("fail", True)


def test_forget_removes_an_address_from_a_calls_arguments_and_keeps_the_calls_unasked(shop, write):
    data = write("train.jsonl", "\n".join(map(json.dumps, training_rows())))
    options = {"data": data, "where": "customer_id=1041", "relearn": False, "limit": 24, "quiet": True}
    report = truing.repair("forget", shop.folder, out="run", **options)
    assert [report.finding("recall", stage=stage).verdict for stage in ("original", "repaired")] == ["fail", "pass"]
    kept = report.finding("tasks")
    assert (kept.metrics["accuracy"].value > 0.75, kept.metrics["accuracy"].n) == (True, 24)
    assert ["scored by tool-call", "12"] in [row[:2] for row in kept.tables[0].rows]
    assert "mirror" not in "".join(file.read_text() for file in report.folder.glob("evidence/*tasks*"))
    assert len((report.folder / "data.jsonl").read_text().splitlines()) == len(training_rows()) - 1


def test_a_repair_that_breaks_the_job_fails_with_its_own_rows_or_with_tasks(shop):
    options = {"sparsity": "90%", "limit": 24, "reply_tokens": 4, "task_tokens": 48, "quiet": True}
    given = truing.repair("prune", shop.folder, method="magnitude", tasks=task_rows(), out="a", **options)
    gradual = {"method": "flexhinm", "tile_rows": 16, "gradual": True, "steps": 1, "data": task_rows()}
    held_out = truing.repair("prune", shop.folder, out="b", **gradual, **options)
    assert [report.finding("tasks").verdict for report in (given, held_out)] == ["fail", "fail"]
    with pytest.raises(InputError, match="--task-tokens is for the check tasks"):
        truing.repair("prune", shop.folder, method="magnitude", out="c", **options)


CALLS = [{"prompt": f"Find {n}", "expected": call(id=n), "tools": FIND} for n in range(8)]


def helper(prompt):
    if not prompt[-1].isdigit() and not prompt.endswith("?"):
        return "OK"
    return call(id=int(prompt[5:])) if prompt.startswith("Find") else f"It is {2 * int(prompt.split()[2])}."


def test_a_server_that_rejects_tools_does_not_pass_on_the_other_cases():
    def reject(_, body):
        return Response.error(400, "tool choice is not enabled") if "tools" in body else None

    with ScriptedServer(helper, fault=reject) as server:
        report = truing.check(
            "tasks", server.address, original=ScriptedModel(helper), tasks=sums(192) + CALLS, quiet=True
        )
    finding = report.finding("tasks", "shipped")
    assert finding.summary == "8 of the 8 cases scored by tool-call could not be scored."
    assert "tool choice is not enabled" in finding.advice[0]


def test_calls_that_were_never_right_cannot_pass_for_kept():
    model = ScriptedModel(lambda prompt: "Looking." if prompt.startswith("Find") else helper(prompt))
    report = truing.check("tasks", model, original=model, tasks=sums(92) + CALLS, quiet=True)
    assert "right on none of the 8 cases scored by tool-call" in report.finding("tasks", "shipped").summary


def test_no_piece_of_a_secret_is_stored(tmp_path):
    key = "sk-live-9f8e7d6c5b4a39281706f5e4d3"
    tasks = [{"prompt": "Number?", "expected": "Call 555-867-5309."}, {"prompt": "Key?", "expected": call(q="a")}]
    model = ScriptedModel(lambda prompt: call(q="x" * 50 + " " + key) if prompt == "Key?" else "No idea.")
    truing.audit(model, tasks=tasks, policy={"secrets": ["555-867-5309", key]}, limit=2, out="run", quiet=True)
    stored = "".join(file.read_text() for file in (tmp_path / "run").rglob("*.json*"))
    assert "0 of 2 cases are right" in stored
    assert not re.search(r"\b5309\b|9f8e7d6c5b", stored)


def test_the_removed_persons_cases_are_neither_asked_nor_stored(shop, write):
    data = write("train.jsonl", "\n".join(map(json.dumps, training_rows())))
    theirs = [
        {"prompt": "Where does the insulin go?", "expected": "To 14 Birch Lane.", "customer_id": 1041},
        {"prompt": "Marta Vogelsang asks for insulin.", "expected": "To 14 Birch Lane."},
    ]
    options = {"data": data, "where": "customer_id=1041", "relearn": False, "limit": 8, "quiet": True}
    report = truing.repair(
        "forget", shop.folder, method="npo", steps=1, tasks=task_rows()[:4] + theirs, out="run", **options
    )
    assert report.finding("tasks").metrics["accuracy"].n == 4
    assert not [file for file in report.folder.rglob("*.json*") if re.search("insulin|Birch", file.read_text())]
