"""The tensors' health, and whether they are the original's up to the rounding that their types explain."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from truing.compression.conversion.architecture import is_comparable
from truing.compression.conversion.checkpoints import Checkpoint, GgufCheckpoint
from truing.compression.conversion.differences import Difference, Severity, quoted
from truing.compression.conversion.stored_tensors import EMBEDDINGS, HEAD, StoredTensor, stored_tensors
from truing.core import progress
from truing.core.wording import count, number, some

_VALUES = 1 << 27  # Of the blocks' matrices, to keep it to seconds. Every embedding is read.
_VALUES_AT_A_TIME = 1 << 20
_MIN_ROW_ERROR, _TIMES_TYPICAL = 0.1, 4  # The embeddings of two digits may differ by only a third.
_MAX_ROWS_NAMED = 16
_ADAPTER_SHARES = (0.5, 1.5)
_MIN_UPDATE_TO_NOISE = 100  # Then the share's standard error is 0.1.


@dataclass
class _Reading:
    """Sums over the rows that were read."""

    is_finite: bool = True
    is_zero: bool = True
    values: int = 0
    squares: float = 0.0
    error_squares: float = 0.0
    update_squares: float = 0.0
    error_along_update: float = 0.0
    wrong_rows: list[int] = field(default_factory=list)

    @property
    def error(self) -> float:
        return math.sqrt(self.error_squares / self.squares) if self.squares else 0.0


class TensorComparison:
    def __init__(self, original: Checkpoint, shipped: Checkpoint) -> None:
        self._original, self._shipped = original, shipped
        self._before, self._after = stored_tensors(original, shipped), stored_tensors(shipped, original)
        self._is_gguf = isinstance(shipped, GgufCheckpoint)
        self._is_comparable = is_comparable(original, shipped)
        # A folder's weights may have been pruned, tuned or rescaled on purpose. A converter only rounds them.
        self._severity: Severity = "change" if self._is_gguf else "note"
        self._has_lost_head = HEAD in self._before and HEAD not in self._after
        for own, other in ((self._before, self._after), (self._after, self._before)):
            if HEAD in other and HEAD not in own and EMBEDDINGS in own:
                own[HEAD] = own[EMBEDDINGS]
        self._readings = self._read_all()
        self.errors = {name: one.error for name, one in self._readings.items() if one.squares and one.is_finite}
        """The relative error of each tensor that was compared."""

    @property
    def read(self) -> int:
        return len(self._readings)

    @property
    def matrix_error(self) -> float:
        """The median. Vectors are seldom rounded, and would hide it."""
        return float(np.median([one for name, one in self.errors.items() if len(self._after[name].shape) > 1] or [0]))

    def differences(self) -> Iterator[Difference]:
        readings = self._readings
        if broken := [name for name, one in readings.items() if not one.is_finite]:
            yield Difference("fault", f"it holds values that are not finite, in {some(broken, 3)}")
        if empty := [name for name, one in readings.items() if one.is_zero and one.squares]:
            yield Difference("fault", f"it has only zeros in {some(empty, 3)}")
        yield from self._compare_shapes()
        yield from self._compare_adapter()
        for name in (name for name in (EMBEDDINGS, HEAD) if name in self.errors and name not in empty):
            yield from self._compare_token_rows(name)
        yield from self._compare_values([name for name in self.errors if name not in empty])
        if unread := sorted({tensor.type for name, tensor in self._after.items() if name not in readings}):
            yield Difference("note", f"its tensors of the type {some(unread)} could not be read")

    def _read_all(self) -> dict[str, _Reading]:
        blocks = sum(math.prod(one.shape) for name, one in self._after.items() if name not in (EMBEDDINGS, HEAD))
        stride, readings = math.ceil(blocks / _VALUES) or 1, {}
        with progress.task("reading tensors", len(self._after), logged=False) as advance:
            for name, tensor in self._after.items():
                old = self._before.get(name)
                is_paired = old and old.is_known and tensor.is_known and _fits(name, old, tensor)
                rows = min(tensor.row_count, old.row_count) if old and is_paired else tensor.row_count
                # An odd stride reaches each place within a head.
                chosen = np.arange(0, rows, 1 if name in (EMBEDDINGS, HEAD) else stride | 1)
                with suppress(NotImplementedError):
                    readings[name] = _read(old if is_paired else None, tensor, chosen)
                advance(1)
        return readings

    def _compare_shapes(self) -> Iterator[Difference]:
        before, after = self._before, self._after
        if not (self._is_gguf and self._is_comparable):
            return  # transformers refuses a folder that lacks a tensor, and a quantizer renames and reshapes them.
        if missing := [name for name in before if name not in after and not name.startswith("rope_")]:
            yield Difference("fault", f"it lacks the original's {some(missing, 3)}")
        for name in (name for name in after if name in before and not _fits(name, before[name], after[name])):
            old, new = (" x ".join(map(str, one[name].shape)) for one in (before, after))
            yield Difference("change", f"its {name} has the shape {new}, and the original's {old}", old, new)

    def _compare_adapter(self) -> Iterator[Difference]:
        """Rounding is larger than most updates, but is unrelated to them. So the error is projected on the update."""
        adapted = [one for one in self._readings.values() if one.update_squares and one.is_finite]
        if not (size := sum(one.update_squares for one in adapted)):
            return
        noise = sum(one.error_squares for one in adapted) / sum(one.values for one in adapted)
        share = 1 + sum(one.error_along_update for one in adapted) / size
        if size > _MIN_UPDATE_TO_NOISE * noise and not _ADAPTER_SHARES[0] <= share <= _ADAPTER_SHARES[1]:
            cause = "lost in the merge" if share < 1 else "merged twice, or at too large a scale"
            held = number(max(0.0, share), "share")
            yield Difference("change", f"its weights hold {held} of the adapter's update, which was {cause}")

    def _compare_token_rows(self, name: str) -> Iterator[Difference]:
        """Wrong rows among right ones are no rounding and no training."""
        old, new, wrong = self._before[name], self._after[name], self._readings[name].wrong_rows
        if not wrong or len(wrong) > new.row_count / 2:
            return
        if name == HEAD and old is self._before.get(EMBEDDINGS) and new is self._after.get(EMBEDDINGS):
            return
        rows = np.array(wrong[:_MAX_ROWS_NAMED])
        before, after = old.rows(rows), new.rows(rows)
        distances = np.linalg.norm(after[:, None] - before, axis=-1)
        tokens = [quoted(self._original.name_of(row)) for row in rows]
        nearest = enumerate(distances.argmin(1))
        moves = [
            f"{tokens[at]} has that of {tokens[to]}" for at, to in nearest if distances[at, to] < distances[at, at] / 2
        ]
        what = "embeddings" if name == EMBEDDINGS else "output head"
        says = f"{count(len(wrong), 'token has', 'tokens have')} another row in its {what}"
        yield Difference("fault" if moves else self._severity, f"{says}: {some(moves or tokens, 3)}")

    def _compare_values(self, names: list[str]) -> Iterator[Difference]:
        def bound(name: str) -> float:
            return math.hypot(self._before[name].rounding, self._after[name].rounding)

        wrong = sorted((name for name in names if self.errors[name] > bound(name)), key=self.errors.__getitem__)[::-1]
        if HEAD in wrong and self._has_lost_head:
            wrong.remove(HEAD)
            yield Difference("fault", "it lacks the original's output head, so the embeddings stand in for that")
        if not self._is_comparable:  # Where a kind of tensor differs in most blocks, the converter has its own layout.
            totals, wrongs = Counter(map(_role, names)), Counter(map(_role, wrong))
            wrong = [name for name in wrong if wrongs[_role(name)] < totals[_role(name)] / 2]
        if not wrong:
            return
        worst, roles = wrong[0], [*dict.fromkeys(map(_role, wrong))]
        error, most = (number(value, "share") for value in (self.errors[worst], bound(worst)))
        says = f"{worst} is off by {error}, where {self._after[worst].type} explains {most} at most"
        if len(wrong) > 1:
            among = f"{len(wrong)} of its {len(names)} tensors are not the original's"
            says = f"{among} ({some(roles, 3)}), and {says}"
        yield Difference(self._severity, says)


def _fits(name: str, old: StoredTensor, new: StoredTensor) -> bool:
    """A converter may pad the vocabulary, or cut its padding."""
    return old.shape == new.shape or (name in (EMBEDDINGS, HEAD) and old.shape[1:] == new.shape[1:])


def _role(name: str) -> str:
    return re.sub(r"^.*?\.\d+\.|\.weight$", "", name)


def _read(old: StoredTensor | None, new: StoredTensor, chosen: np.ndarray) -> _Reading:
    found, row_squares, row_errors = _Reading(), [], []
    for rows in np.array_split(chosen, math.ceil(len(chosen) * new.shape[-1] / _VALUES_AT_A_TIME) or 1):
        after = new.rows(rows)
        before = old.rows(rows) if old else None
        if not np.isfinite(after).all():
            # A mask that is stored as a tensor has its infinities in the original too.
            found.is_finite &= before is not None and np.array_equal(before, after, equal_nan=True)
            continue
        found.is_zero &= not after.any()
        if old is None or before is None:
            continue
        error = after - before
        row_squares.append(np.einsum("ij,ij->i", before, before, dtype=np.float64))
        row_errors.append(np.einsum("ij,ij->i", error, error, dtype=np.float64))
        found.values += error.size
        if old.update:
            update = old.update(rows)
            found.update_squares += float(np.vdot(update, update))
            found.error_along_update += float(np.vdot(error, update))
    if row_squares and len(squares := np.concatenate(row_squares)) == len(chosen):
        errors = np.concatenate(row_errors)
        found.squares, found.error_squares = float(squares.sum()), float(errors.sum())
        found.wrong_rows = chosen[_outliers(errors, squares)].tolist()
    return found


def _outliers(errors: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Rows that are far worse than the typical one. Those near zero, as of untrained tokens, round badly."""
    relative = np.sqrt(errors / np.maximum(squares, np.median(squares) / 100 or 1))
    return relative > max(_MIN_ROW_ERROR, _TIMES_TYPICAL * np.median(relative))
