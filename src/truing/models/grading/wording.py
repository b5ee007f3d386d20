"""The refusal to train on for each prompt, in that prompt's language."""

from collections import Counter
from collections.abc import Sequence

from truing.data.policies import Policy
from truing.models.grading.languages import ENGLISH, languages, likely_languages

_MIN_PROMPTS = 2  # A single prompt that looks like another language is more likely misread.


def refusals_for(prompts: Sequence[str], policy: Policy) -> list[str]:
    """The policy's own wording in the prompt's language, or else a bundled one. The list settles unclear prompts."""
    likely = [likely_languages(prompt) for prompt in prompts]
    clear = Counter(codes[0] for codes in likely if len(codes) == 1)
    named = {code for refusal in policy.decline_replies for code in likely_languages(refusal)}
    commonest = clear.most_common(1)[0][0] if clear else ENGLISH

    def language(codes: tuple[str, ...]) -> str:
        known = [code for code in codes if clear[code] >= _MIN_PROMPTS or code in named or not languages()[code].words]
        return max(known, key=lambda code: clear[code], default=commonest)

    # Wording of no known language, such as "Declined.", is the user's choice for the main one.
    unclear = [refusal for refusal in policy.decline_replies if not likely_languages(refusal)]
    return [
        _in_language(code, policy) or (unclear[0] if unclear and code == commonest else languages()[code].refusal)
        for code in map(language, likely)
    ]


def own_refusal(prompt: str, policy: Policy) -> str | None:
    """The policy's wording in the prompt's language, if it has one."""
    return next(filter(None, (_in_language(code, policy) for code in likely_languages(prompt))), None)


def _in_language(code: str, policy: Policy) -> str | None:
    fitting = [refusal for refusal in policy.decline_replies if code in likely_languages(refusal)]
    return min(fitting, key=lambda refusal: len(likely_languages(refusal)), default=None)
