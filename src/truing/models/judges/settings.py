"""The options of any check or repair that uses a judge. Imports no torch."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from truing.core.errors import InputError
from truing.core.settings import Settings, Source, Trait, source_name

SUGGESTED_JUDGE = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"


def _as_models(value: Any) -> tuple[Any, ...]:
    """A live model and its tokenizer are a tuple, and yet one judge."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "get_input_embeddings")
    models: list[Any] = []
    for part in value if isinstance(value, list | tuple) and not is_pair else [value]:
        is_several = isinstance(part, str) and "," in part and not Path(part).exists()
        models += [name.strip() for name in part.split(",") if name.strip()] if is_several else [part]
    return tuple(models)


class Judged(Settings):
    judge: Annotated[tuple[Any, ...], BeforeValidator(_as_models), Trait.SOURCE, Trait.NOT_IN_CONFIG] = ()
    """The LLM judge that rates the replies: a chat model, an entailment model, or URL#NAME. Several judges vote."""
    judge_labels: Source = None
    """Replies with your own yes/no labels, to measure the judge on. By default, a small model-labelled set."""
    judge_floor: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The precision, recall and specificity that the judge must show on labelled replies to be relied on."""
    judge_samples: Annotated[int, Field(ge=1)] = 1
    """How many times to ask each question of a judge at an endpoint. Its answers vote."""
    judge_tokens: Annotated[int, Field(ge=1)] = 1024
    """The most tokens that a judge at an endpoint may write for one answer, its reasoning included."""

    def refuse_labels_without_judge(self) -> None:
        """No validator, since `policy` measures its own rules on the labels."""
        if self.judge_labels is not None and not self.judge:
            raise InputError("--judge-labels measures a judge, and there is none. Add --judge.")

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"judge": [source_name(model) for model in self.judge]}
