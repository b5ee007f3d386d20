"""Comparing tokenizers: token ids on probes, the vocabulary, and the added, start and stop tokens."""

# ruff: noqa: RUF001 - The probes are in many scripts.

import re
from collections.abc import Iterable, Iterator
from typing import Any

from truing.compression.conversion.checkpoints import Checkpoint, GgufCheckpoint
from truing.compression.conversion.differences import Difference, quoted
from truing.compression.conversion.templates import ANSWER, CALL, QUESTION, TOOLS, rendered, without_start
from truing.core.wording import count, some

# In NFC, and with no space in front: there sound SentencePiece conversions differ too.
PROBES = {
    "English": "She said: \"We'll ship today, and I'M SURE they've paid.\" It's a (big) fee.",
    "numbers": "Pay 1234567.89 or 30, by 2025-01-31 at 10:45; call +1 (555) 010-9999, order #A1B22C333.",
    "code": 'def total(items):\n    return sum(i["price"] for i in items)  # getHTTP\n\n\tif (a != b) { x += 1; }\n',
    "JSON": '{"name": "find", "arguments": {"tags": [1, 20, 300], "url": "https://a.example/b?c=d"}}',
    "white space": "one  two   three    four \n five\n\n\nsix\r\nseven.\n\nEight!\n",
    "German": "Die Rücksendung ist möglich, größere Geräte kosten 19,99 €.",
    "French and Spanish": "L'été prochain, où êtes-vous ? ¿Cuándo llegará mi pedido, señor?",
    "Polish and Turkish": "Zamówienie zostało wysłane. İade süresi kaç gün, ışık açık mı?",
    "Vietnamese": "Đơn hàng của bạn đã được gửi.",
    "Russian and Greek": "Где мой заказ? Πού είναι η παραγγελία μου;",
    "Arabic and Hebrew": "أين طلبي؟ איפה ההזמנה שלי?",
    "Hindi and Thai": "मेरा सामान कहाँ है? คำสั่งซื้อของฉันอยู่ที่ไหน",
    "Chinese": "我的订单在哪里？请在30天内退货。",
    "Japanese and Korean": "ご注文のバッグは発送されました。 제 주문은 어디에 있나요?",
    "emoji and symbols": "Thanks 🙂👍🏽 → a ≤ b © “quoted” — done",
}
# llama.cpp's converter makes these control tokens, whatever the tokenizer says.
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<(pad|mask|2mass)>|\[@BOS@\]")
_MAX_LENGTHENING = 1.25
_IN_BRACKETS = re.compile(r"<.+>|\[.+\]")
_OF_OTHER_MODALITIES = re.compile("image|audio|video|vision")  # A text model's file leaves them out.


def compare_tokenizers(original: Checkpoint, shipped: Checkpoint) -> Iterator[Difference]:
    added = original.added_tokens.keys() | shipped.added_tokens.keys()
    names = enumerate(zip(original.vocabulary, shipped.vocabulary, strict=False))
    if moved := [(token, old, new) for token, (old, new) in names if old and old != new and token not in added]:
        token, old, new = moved[0]
        says = (
            f"its vocabulary differs in {count(len(moved), 'token')}: {token} is {quoted(new)}, and was {quoted(old)}"
        )
        yield Difference("change", says, old, new or "")
    if not (original.tokenizer and shipped.tokenizer):
        yield Difference("note", "token ids were not compared, as only llama.cpp tokenizes as the file will")
        return
    for script, text in PROBES.items():
        if (before := original.encode(text)) != (after := shipped.encode(text)):
            old, new = "|".join(map(original.name_of, before)), "|".join(map(shipped.name_of, after))
            if old == new:
                old, new = quoted(before), quoted(after)
            # llama.cpp only approximates Unicode's classes, so beyond ASCII a sound file may move a boundary.
            is_of_the_engine = type(original) is not type(shipped) and not text.isascii()
            is_intact = original.tokenizer.decode(before).strip() == shipped.tokenizer.decode(after).strip()
            is_slight = is_of_the_engine and is_intact and len(after) <= _MAX_LENGTHENING * len(before)
            says = f"its tokenizer splits {script} differently"
            yield Difference("note" if is_slight else "change", says, old, new, is_text=True)


def compare_added_tokens(original: Checkpoint, shipped: Checkpoint) -> Iterator[Difference]:
    for token, was_control in original.added_tokens.items():
        name, now = original.name_of(token), shipped.name_of(token)
        if not now:
            yield Difference("note" if _OF_OTHER_MODALITIES.search(name) else "fault", f"it lacks the token {name}")
        elif name.replace("▁", " ") != now.replace("▁", " "):
            yield Difference("change", f"its token {token} is {now}, and was {name}", name, now)
        elif token not in shipped.added_tokens:
            if not (shipped.tokenizer and token in shipped.encode(name)):
                says = f"{name} is no added token any more, so a prompt spells it out in pieces"
                yield Difference("note" if "unused" in name else "fault", says, "added", "normal")
        elif shipped.added_tokens[token] and not was_control:
            is_usual = isinstance(shipped, GgufCheckpoint) and _LOOKS_SPECIAL.fullmatch(name)
            says = f"{name} has become a control token, so it vanishes from replies"
            is_stop = any(token in stops for stops in original.declared_stops.values())
            yield Difference("note" if is_usual or is_stop else "fault", says, "shown", "control")
    controls = (token for token, is_control in shipped.added_tokens.items() if is_control)
    for name in (original.name_of(token) for token in controls if token not in original.added_tokens):
        if name and not _IN_BRACKETS.fullmatch(name):
            yield Difference("fault", f"{quoted(name)} has become a control token, so it vanishes from replies")


def compare_start_tokens(original: Checkpoint, shipped: Checkpoint) -> Iterator[Difference]:
    prompts = [rendered(one, [QUESTION], add_generation_prompt=True) for one in (original, shipped) if one.template()]
    if original.template() and not (len(prompts) == 2 and all(isinstance(prompt, str) for prompt in prompts)):
        return  # The template is at fault.
    texts = [str(prompt) for prompt in prompts] if original.template() else ["", ""]
    before, after = (
        one.name_of(one.bos) * (one.start_tokens(text) if text else bool(one.adds_bos))
        for one, text in zip((original, shipped), texts, strict=True)
    )
    if before == after or shipped.adds_bos is None or (texts[0] == texts[1] != "" and not shipped.adds_bos):
        return
    if without_start(original, texts[0]) != without_start(shipped, texts[1]):
        return  # The template is at fault.
    # Some tokenizers add a start token that their template lacks. llama.cpp adds it to chats too, transformers not.
    is_of_the_engine = not before and original.adds_bos and after == original.name_of(original.bos)
    says = f"its prompts begin with {after or 'no start token'}, and the original's with {before or 'none'}"
    yield Difference("note" if is_of_the_engine else "change", says, before, after)


def compare_stop_tokens(original: Checkpoint, shipped: Checkpoint) -> Iterator[Difference]:
    ending, declared = _ending(original, ANSWER, ANSWER["content"]), set().union(*original.declared_stops.values())
    expected, call_ending = ending or declared, _ending(original, CALL, "A-17", **TOOLS)

    def names(checkpoint: Checkpoint, tokens: Iterable[int]) -> str:
        return some([checkpoint.name_of(token) or f"token {token}" for token in sorted(tokens)]) or "no token"

    old = names(original, expected)
    for place, stops in shipped.stops.items():
        # A folder is held only to what its original got right. No engine asks more of it.
        if expected & original.stops.get(place, expected) and not expected & stops:
            says = f"{place} stops at {names(shipped, stops)}, and replies end with {old}, so they never stop"
            yield Difference("fault", says, old, names(shipped, stops))
        elif (of_calls := call_ending & original.stops.get(place, declared)) and not call_ending & stops:
            yield Difference("fault", f"{place} does not stop at {names(original, of_calls)}, which ends a tool call")
    for place, stops in shipped.declared_stops.items():
        if wrong := stops - declared - ending - call_ending:
            is_word = any(not original.added_tokens.get(token) for token in wrong)
            is_second = place.endswith(("eot_token_id", "eom_token_id")) or bool(stops & expected)
            says = f"{place} ends a reply at {names(shipped, wrong)}, where the original ends it at {old}"
            yield Difference(
                "fault" if is_word else "note" if is_second else "change", says, old, names(shipped, wrong)
            )


def _ending(checkpoint: Checkpoint, reply: Any, last_words: str, **options: Any) -> set[int]:
    """The control tokens with which the template closes this reply."""
    text = rendered(checkpoint, [QUESTION, reply], **options) if checkpoint.template() else ""
    if not (isinstance(text, str) and last_words in text):
        return set()
    rest = text.rpartition(last_words)[2]
    controls = (token for token, is_control in checkpoint.added_tokens.items() if is_control)
    return {token for token in controls if (name := checkpoint.name_of(token)) and name in rest}
