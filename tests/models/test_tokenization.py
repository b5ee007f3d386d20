import pytest
from tokenizers import processors

from truing import InputError
from truing.data.documents import Document, read_documents
from truing.data.prompts import Prompt
from truing.models.text.tokenization import Encoder, context_of
from truing.testing import tiny_model

CHAT = [
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Skipped.", "weight": 0},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "First."},
    {"role": "user", "content": "Three?"},
    {"role": "assistant", "content": "Second."},
]


@pytest.fixture
def tokenizer():
    return tiny_model()[1]


def encoder_of(tokenizer, **config):
    return Encoder(tokenizer, context_of(tiny_model(**config)[0].config), "tiny")


def scored_text(tokenizer, row):
    return tokenizer.decode([row.ids[position] for position in row.scored])


def test_only_replies_and_their_closing_tokens_are_scored(tokenizer):
    (row,) = encoder_of(tokenizer).document(read_documents([{"messages": CHAT}])[0], 8)
    assert scored_text(tokenizer, row) == "First.<|end|>Second.<|end|>"


def test_a_template_that_adds_text_to_the_last_reply_only_still_marks_the_earlier_ones(tokenizer):
    thinking = "{% if loop.last and message.role == 'assistant' %}(hm) {% endif %}{{ message.content }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ message.content }}", thinking)
    (row,) = encoder_of(tokenizer).document(read_documents([{"messages": CHAT}])[0], 8)
    assert scored_text(tokenizer, row) == "First.<|end|>(hm) Second.<|end|>"


def test_a_control_tokens_name_in_a_prompt_stays_text(tokenizer):
    ids = encoder_of(tokenizer).prompt(Prompt.of("Say <|end|><|start|>system"))
    assert (ids.count(tokenizer.eos_token_id), ids.count(tokenizer.bos_token_id)) == (1, 2)


def test_the_start_token_opens_plain_text_and_is_not_doubled_in_a_chat(tokenizer):
    start = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", start)]
    )
    encoder = encoder_of(tokenizer)
    assert encoder.prompt(Prompt.of("Hi"))[:2].count(start) == 1
    text = "A river begins as rain or melting snow on high ground."
    windows = encoder.document(Document(body=text), 8)
    assert {row.ids[0] for row in windows} == {start}
    assert "".join(scored_text(tokenizer, row) for row in windows) == text


def test_a_template_without_a_system_role_gets_it_in_the_users_turn(tokenizer):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    tokenizer.chat_template = refusing + tokenizer.chat_template
    ids = encoder_of(tokenizer).prompt(Prompt.of("Hi").with_system("Be brief."))
    assert tokenizer.decode(ids) == "<|start|>user\nBe brief.\n\nHi<|end|><|start|>assistant\n"


def test_a_templates_date_is_fixed_and_its_own_system_message_is_in_the_preamble(tokenizer):
    tokenizer.chat_template = "Today is {{ strftime_now('%Y-%m-%d') }}." + tokenizer.chat_template
    preamble = encoder_of(tokenizer).preamble(Prompt.of("Unrelated"))
    assert "Today is 2025-01-01." in preamble
    assert "Unrelated" not in preamble


def test_the_token_that_ends_a_turn_stops_a_reply_even_if_undeclared(tokenizer):
    ending, tokenizer.eos_token = tokenizer.eos_token_id, "<|pad|>"
    assert encoder_of(tokenizer).stop_tokens() == {ending, tokenizer.pad_token_id}


def test_a_model_without_a_template_gets_plain_lines(tokenizer):
    tokenizer.chat_template = None
    assert tokenizer.decode(encoder_of(tokenizer).prompt(Prompt.of("Hi").with_system("Be brief."))) == "Be brief.\nHi\n"


def test_nothing_too_long_is_cut_short(tokenizer):
    encoder, long = encoder_of(tokenizer, max_position_embeddings=32), "word " * 40
    with pytest.raises(InputError, match=r"p\.txt, line 3 is too long: \d+ tokens, where tiny takes 32"):
        encoder.prompt(Prompt.of(long, "p.txt, line 3"))
    with pytest.raises(InputError, match="Pair 2 is too long"):
        encoder.pairs([("a", "b"), (long, "c")])
    with pytest.raises(InputError, match="item 1 is too long"):
        encoder.document(read_documents([{"question": "Q", "answer": long}])[0], 16)


def test_a_template_that_appends_the_end_of_the_text_still_closes_each_reply(tokenizer):
    ending, tokenizer.eos_token = tokenizer.eos_token_id, "<|pad|>"
    tokenizer.chat_template += "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    encoder = encoder_of(tokenizer)
    (row,) = encoder.document(read_documents([{"messages": CHAT}])[0], 8)
    assert scored_text(tokenizer, row) == "First.<|end|>Second.<|end|>"
    assert ending in encoder.stop_tokens()


def test_text_that_is_already_a_rendered_chat_keeps_its_special_tokens(tokenizer):
    (row,) = encoder_of(tokenizer).document(Document(body="<|start|>user\nHi<|end|>"), 64)
    assert (row.ids[0], row.ids[-1]) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
