"""The finding. Its summary and metrics are repeatable, so times appear only in notes, tables and pictures."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from truing.core import stats
from truing.core.scorecard import Scorecard
from truing.core.wording import count, number, sentence, some
from truing.data.files import MEGABYTE
from truing.graphs import figures
from truing.graphs.grid import FULL_GRAPH
from truing.graphs.memory import format_bytes
from truing.graphs.results import PointResult, Sweep
from truing.graphs.selection import Choice, differ_beyond_seeds, difference
from truing.graphs.settings import Batching
from truing.graphs.trends import BOUND_EXPONENTS, gap_correlation, measured_exponents

_MIN_LEAD_OVER_MAJORITY = 0.01
_LATE = 0.8  # A run whose best step comes after this share of its steps may not have finished learning.
_NOTABLY_FASTER = 0.8  # As a share of the recommended setting's time. A smaller lead may be the machine's noise.


def evaluate_sweep(sweep: Sweep, settings: Batching, card: Scorecard) -> str:
    if not sweep.usable:
        if any(outcome.has_diverged for outcome in sweep.outcomes):
            card.doubt("training diverged under every setting that fits", "Lower --rate, or scale the features.")
        else:
            card.doubt(
                f"every setting met a batch that needs over {_describe_budget(sweep, settings)}",
                "Give it more --memory.",
            )
        return "nothing could be trained"
    choice = Choice.of(sweep, settings)
    if _beats_majority(sweep, choice.best, majority_accuracy := sweep.metadata["guessing"]):
        card.recommend(f"train on {choice.recommended.setting.name}", f"{_loader_advice(choice.recommended)}.")
    else:
        card.doubt(
            f"no setting does clearly better than naming the commonest class, at {number(majority_accuracy, 'share')}",
            "Check the features and the labels, change --rate or --steps, or give more validation nodes.",
        )
    _add_recommended(sweep, choice, card)
    _add_trends(sweep, choice, settings, card)
    card.add("target_accuracy", stats.census(choice.targets.accuracy, 1))
    card.add("target_loss", stats.census(choice.targets.loss, 1))
    card.add("tied_settings", stats.census(len(choice.tied), len(sweep.usable)))
    notes = (
        _choice_notes(choice, settings),
        _noise_notes(sweep, choice),
        _time_notes(choice),
        _unfinished_notes(sweep, settings),
    )
    for note in chain(*notes):
        card.note(note)
    figures.show(sweep, choice, settings, card)
    return _recommendation(sweep, choice)


def _beats_majority(sweep: Sweep, best: PointResult, majority_accuracy: float) -> bool:
    """The best of many settings and steps beats the majority class by luck, so its whole interval must."""
    # Any guess has a balanced accuracy near chance, so there the interval is corrected for each evaluation.
    tries = sum(len(one.runs[0]["curve"]) for one in sweep.usable) if sweep.metadata["class_sizes"] else 1
    low, _ = _accuracy(best, "validation").among(tries).interval() or (0.0, 1.0)
    return low > majority_accuracy and best.accuracy >= majority_accuracy + _MIN_LEAD_OVER_MAJORITY


def _accuracy(outcome: PointResult, split: str) -> stats.Estimate:
    correct, weights = outcome.correct(split).mean(axis=0), outcome.weights(split)
    rate = stats.proportion(float(np.average(correct, weights=weights)), len(correct))
    effective = weights.sum() ** 2 / np.square(weights).sum() / len(correct)  # Kish's share of the sample.
    return replace(rate, bounds=lambda confidence, n: rate.interval(confidence, max(1, round(effective * n))) or (0, 1))


def _loader_advice(chosen: PointResult) -> str:
    if chosen.setting == FULL_GRAPH:
        return "It needs no loader"
    fan_outs = [chosen.setting.fan_out] * chosen.metadata["hops"]
    matrix = ", transform=ToSparseTensor(layout=torch.sparse_csr)" if chosen.metadata["takes_matrix"] else ""
    return (
        f"Use NeighborLoader(data, input_nodes=train_idx, batch_size={chosen.batch_size}, num_neighbors={fan_outs}, "
        f"shuffle=True{matrix})"
    )


def _recommendation(sweep: Sweep, choice: Choice) -> str:
    chosen, full = choice.recommended, sweep.full_graph

    def result(outcome: PointResult) -> str:
        return f"{number(outcome.accuracy, 'share')} in {format_bytes(outcome.peak or 0)}"

    against = f", against the full graph's {result(full)}" if full.is_usable and chosen is not full else ""
    noise = " All differences in accuracy are within noise." if len(choice.tied) == len(sweep.usable) > 1 else ""
    advice = _loader_advice(chosen)
    measure = "balanced " * bool(sweep.metadata["class_sizes"]) + "validation accuracy"
    return f"train on {chosen.setting.name}: its {measure} is {result(chosen)}{against}.{noise} {advice}"


def _add_recommended(sweep: Sweep, choice: Choice, card: Scorecard) -> None:
    chosen = choice.recommended
    runs = len(chosen.runs)
    card.add("batch_size", stats.census(chosen.batch_size, 1))
    card.add("fan_out", stats.census(chosen.setting.fan_out, 1))
    card.add("test_accuracy", _accuracy(chosen, "test"))
    card.add("validation_accuracy", _accuracy(chosen, "validation"), control=sweep.metadata["guessing"])
    for name, steps in (("accuracy", chosen.to_accuracy(choice.targets)), ("loss", chosen.to_loss(choice.targets))):
        on_log_scale = stats.mean(np.log(steps).tolist()) if len(steps) == runs else stats.NOTHING
        card.add(f"iterations_to_{name}", on_log_scale.transformed(lambda value: float(np.exp(value))))
    card.add("peak_memory", stats.census((chosen.peak or 0) / MEGABYTE, runs))
    card.add("structure_score", stats.census(chosen.structure_score, sweep.metadata["training"]))
    if sweep.full_graph.is_usable:
        card.add("gain_over_full_graph", difference(chosen, sweep.full_graph, "test"))


def _add_trends(sweep: Sweep, choice: Choice, settings: Batching, card: Scorecard) -> None:
    measured = measured_exponents(sweep.usable, choice.targets)
    for name, estimate, bound in zip(("batch_size", "fan_out"), measured, BOUND_EXPONENTS[settings.loss], strict=True):
        card.add(f"{name}_exponent", estimate, control=bound)
    card.add("gap_correlation", gap_correlation(sweep))


def _describe_budget(sweep: Sweep, settings: Batching) -> str:
    limit = sweep.metadata["limit"]
    return format_bytes(limit) + ("" if limit == settings.memory else ", the most that this machine can spare")


def _choice_notes(choice: Choice, settings: Batching) -> Iterator[str]:
    target = number(choice.targets.accuracy, "share")
    if settings.target_accuracy and choice.meets_target:
        enough = f"at {target} in every run"
    else:
        enough = f"within {number(settings.tolerance, 'share')} of the best validation accuracy"
    rivals = f"takes the least work of the {len(choice.candidates)} settings that are"
    claim = rivals if len(choice.candidates) > 1 else "is the only setting that is"
    yield sentence([f"{choice.recommended.setting.name} {claim} {enough}"])
    if not choice.meets_target:
        yield f"No setting reached the target of {target} in all its runs."


def _noise_notes(sweep: Sweep, choice: Choice) -> Iterator[str]:
    if len(sweep.usable) == 1:
        return
    if len(choice.best.runs) == 1:
        yield "With one seed, no difference can be told from the luck of a run. Raise --seeds."
        return
    if worse := len(sweep.usable) - len(choice.tied):
        yield f"Clearly less accurate than the best: {worse} of {len(sweep.usable)}."
    if differ_beyond_seeds([np.log(one.work(choice.targets)).tolist() for one in choice.candidates]) is False:
        yield "In work, the candidates differ no more than seeds do."


def _time_notes(choice: Choice) -> Iterator[str]:
    """Work is only a proxy for time, so note where the wall clock disagrees."""
    times = [(one.mean_of_all(one.to_accuracy(choice.targets, "seconds")), one) for one in choice.candidates]
    own, _ = times[0]
    least, fastest = min(times, key=lambda pair: pair[0] or np.inf)
    if own and least and least <= _NOTABLY_FASTER * own:
        yield f"By this machine's clock {fastest.setting.name} was faster: {least:.2g} s against {own:.2g} s."


def _unfinished_notes(sweep: Sweep, settings: Batching) -> Iterator[str]:
    """The settings that were not trained to the end, and why."""
    if too_large := [outcome for outcome in sweep.outcomes if outcome.peak is None]:
        full = ", the full graph among them," if sweep.full_graph in too_large else ""
        which = too_large[0].setting.name if len(too_large) == 1 else f"{count(len(too_large), 'setting')}{full}"
        yield sentence([f"{which} would need over {_describe_budget(sweep, settings)}"])
    if diverged := [outcome.setting.name for outcome in sweep.outcomes if outcome.has_diverged]:
        yield f"Training diverged under {some(diverged, 3)}. Lower --rate."
    if dropped := sum(len(outcome.runs) < settings.seeds for outcome in sweep.usable):
        yield f"Dropped {count(dropped, 'hopeless setting')} after one seed."
    best_steps = [np.mean([run["best"]["step"] for run in outcome.runs]) for outcome in sweep.usable]
    if unfinished := sum(step >= _LATE * settings.steps for step in best_steps):
        yield f"At the last step {count(unfinished, 'setting')} still improved. More --steps may help them."
