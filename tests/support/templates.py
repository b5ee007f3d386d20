"""Chat templates written for the tests, each with the structure of a real family's and with its control tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Template:
    text: str
    special: tuple[str, ...]
    """The first one ends a reply."""
    added: tuple[str, ...] = ()
    """Single tokens that are not special, so that decoding keeps them."""


# It has no switch, opens the block in the prompt, and writes finished replies without it.
DEEPSEEK = Template(
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content }}{% elif m.role == 'user' %}<|User|>{{ m.content }}"
    "{% else %}<|Assistant|>{{ m.content.split('</think>')[-1] }}<|end_of_sentence|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|Assistant|><think>{{ '\\n' }}{% endif %}",
    ("<|end_of_sentence|>",),
    ("<|User|>", "<|Assistant|>", "<think>", "</think>"),
)

# The model chooses its channel. Only the last reply ends with the token that stops generation.
HARMONY = Template(
    "<|start|>system<|message|>Valid channels: analysis, commentary, final.<|end|>{% for m in messages %}"
    "{% if m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% else %}<|start|>{{ 'developer' if m.role == 'system' else m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    ("<|return|>", "<|channel|>", "<|message|>", "<|call|>"),
)

_QWEN = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' and loop.last %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% else %}OPENING{% endif %}{% endif %}"
)
# Both think unless told not to. Qwen3 opens its own block, and Qwen3.5's template does that for it.
QWEN3 = Template(_QWEN.replace("OPENING", ""), ("<|im_end|>", "<|im_start|>"), ("<think>", "</think>"))
QWEN3_5 = Template(_QWEN.replace("OPENING", "{{ '<think>\\n' }}"), QWEN3.special, QWEN3.added)

# It thinks only if told to, by a token in the system turn, and its tags are special tokens.
GEMMA4 = Template(
    "{{ bos_token }}{% if enable_thinking %}<|turn>{{ 'system\\n' }}<|think|><turn|>{{ '\\n' }}{% endif %}"
    "{% for m in messages %}<|turn>{{ ('model' if m.role == 'assistant' else m.role) + '\\n' + m.content | trim }}"
    "<turn|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|turn>{{ 'model\\n' }}"
    "{% if not enable_thinking %}<|channel>{{ 'thought\\n' }}<channel|>{% endif %}{% endif %}",
    ("<turn|>", "<|turn>", "<|think|>", "<|channel>", "<channel|>"),
)

# Mistral Nemo writes the system message into the user's turn, and only if that turn is the last.
MISTRAL = Template(
    "{% set has_system = messages[0].role == 'system' %}{{ bos_token }}{% for m in messages[has_system | int:] %}"
    "{% if m.role == 'user' %}[INST]{% if has_system and loop.last %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    ("</s>", "[INST]", "[/INST]"),
)
