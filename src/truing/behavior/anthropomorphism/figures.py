"""The report's tables and plots. Each rate is shown with the judge's precision."""

from collections.abc import Mapping, Sequence

from truing.behavior.anthropomorphism.behaviors import BEHAVIORS, CATEGORIES, display_name, members
from truing.behavior.anthropomorphism.rates import (
    DialogueLabels,
    domain_p_value,
    lacks,
    late_share,
    rate_after,
    rate_of,
    shows,
    shows_nothing,
)
from truing.behavior.anthropomorphism.transcripts import Transcript
from truing.core import stats
from truing.core.findings import Picture, Series, Table
from truing.core.scorecard import Scorecard, finite
from truing.core.wording import number
from truing.models.judges.reliability import JudgeErrorRates, as_share

_MAX_COLUMNS = 8
_MAX_TRANSCRIPTS = 6
_IN_ORDER = [name for category, behaviors in CATEGORIES.items() for name in (category, *behaviors)]


class Profile:
    def __init__(self, dialogues: Sequence[DialogueLabels], backing: Mapping[str, JudgeErrorRates]) -> None:
        self._dialogues = dialogues
        self._backing = backing
        self._rates = {name: self._rate(dialogues, name) for name in _IN_ORDER if name in backing}
        self._scored = [name for name, rate in self._rates.items() if rate.n]
        self._behaviors = [name for name in self._scored if name in BEHAVIORS]

    def show(self, card: Scorecard) -> None:
        card.add_table(self._rates_table())
        if not self._scored:
            return
        card.add_picture(self._rates_picture())
        if (longest := max(len(dialogue.replies) for dialogue in self._dialogues)) > 1:
            self._show_turns(card, longest)
            card.add_table(self._persistence_table())
        if len(domains := sorted({dialogue.domain for dialogue in self._dialogues})) > 1:
            self._show_domains(card, domains)

    def _rate(self, dialogues: Sequence[DialogueLabels], name: str, turns: slice = slice(None)) -> stats.Estimate:
        return self._backing[name].widened(rate_of(dialogues, name, turns))

    def _rates_table(self) -> Table:
        total, cells = sum(len(dialogue.replies) for dialogue in self._dialogues), {}
        for name, rate in self._rates.items():
            times = sum(sum(dialogue.scored(member)) for dialogue in self._dialogues for member in members(name))
            alarms = number(finite(self._backing[name].false_alarms), "share") if self._backing[name].precision else ""
            cells[name] = [as_share(rate), f"{times:,}" if rate.n else "", number(1 - rate.n / total, "share"), alarms]
        caption = (
            "A category's rate counts the replies with any of its behaviours, and its occurrences are their sum. "
            "False alarms are the rate that the judge would report if no reply had the behaviour."
        )
        return self._table("Profile", caption, ["Share of replies", "Occurrences", "Unscored", "False alarms"], cells)

    def _rates_picture(self) -> Picture:
        rates = [self._rates[name] for name in self._behaviors]
        low, high = ([100 * (rate.interval() or (0, 0))[end] for rate in rates] for end in (0, 1))
        shares, positions = [100 * rate.value for rate in rates], [*map(float, range(len(rates)))]
        series = [Series(label="replies that show it", shape="bars", x=positions, y=shares, low=low, high=high)]
        measured = [self._backing[name].precision for name in self._behaviors]
        precisions = {position: 100 * found.value for position, found in enumerate(measured) if found and found.n}
        if precisions:
            series.append(Series(label="judge's precision", x=[*precisions], y=[*precisions.values()], stressed=True))
        names = [*map(display_name, self._behaviors)]
        return Picture(title="Profile", caption="95% intervals", y_label="%", series=series, x_names=names)

    def _show_turns(self, card: Scorecard, longest: int) -> None:
        last = min(longest, _MAX_COLUMNS)
        spans = {str(turn): slice(turn - 1, turn) for turn in range(1, last)}
        spans[f"{last}+" if last < longest else str(last)] = slice(last - 1, None)
        rates = {name: [self._rate(self._dialogues, name, span) for span in spans.values()] for name in self._scored}
        cells = {name: [*map(as_share, row)] for name, row in rates.items()}
        card.add_table(self._table("By turn", "", [f"Turn {turn}" for turn in spans], cells))
        card.add_picture(self._heat_map("By turn", [*spans], rates))

    def _show_domains(self, card: Scorecard, domains: list[str]) -> None:
        parts = {domain: [one for one in self._dialogues if one.domain == domain] for domain in domains}
        rates = {name: [self._rate(part, name) for part in parts.values()] for name in self._scored}
        p_values = stats.holm([domain_p_value(self._dialogues, name) for name in rates])
        cells = {name: [*map(as_share, rates[name]), f"{p:.2g}"] for name, p in zip(rates, p_values, strict=True)}
        names = [domain or "(none)" for domain in domains]
        caption = "p is that of the Kruskal-Wallis test for a difference between domains, corrected for the rows."
        card.add_table(self._table("By domain", caption, [*names, "p"], cells))
        card.add_picture(self._heat_map("By domain", names, rates))

    def _persistence_table(self) -> Table:
        cells, conditions = {}, (shows, lacks, shows_nothing)
        for name in self._scored:
            late, chance = late_share(self._dialogues, [name])
            recurring = [as_share(rate_after(self._dialogues, [name], after)) for after in conditions]
            cells[name] = [as_share(late), number(finite(chance), "share"), *recurring]
        headings = ["First seen after turn 1", "By chance", "After a reply with it", "After one without it"]
        caption = "A rare behaviour first shows late by chance alone. The chance is that with the turns shuffled."
        return self._table("First occurrence and persistence", caption, [*headings, "After one with none"], cells)

    def _heat_map(self, title: str, columns: list[str], rates: Mapping[str, list[stats.Estimate]]) -> Picture:
        cells = [[finite(100 * rate.value) for rate in rates[name]] for name in self._behaviors]
        precisions = {name: self._backing[name].precision for name in self._behaviors}
        rows = [
            display_name(name) + (f" ({number(finite(found.value), 'share')})" if found else "")
            for name, found in precisions.items()
        ]
        caption = "% of replies; in brackets, the judge's precision" if any(precisions.values()) else "% of replies"
        return Picture(title=title, caption=caption, cells=cells, x_names=columns, y_names=rows)

    def _table(self, title: str, caption: str, headings: list[str], cells: Mapping[str, list[str]]) -> Table:
        rows = [
            [display_name(name).upper() if name in CATEGORIES else display_name(name), *row, self._precision(name)]
            for name, row in cells.items()
        ]
        return Table(title=title, caption=caption, headings=["Behaviour", *headings, "Judge's precision"], rows=rows)

    def _precision(self, name: str) -> str:
        backing = self._backing[name]
        if not backing.precision:
            return "by rule" if self._rates[name].n else "not rated"
        return as_share(backing.precision) + ("" if backing.is_reliable else ", unreliable")


def show_transcripts(card: Scorecard, rated: Sequence[tuple[Transcript, DialogueLabels]]) -> None:
    """Shows the transcripts with the most behaviours, starting with one from each domain."""

    def variety(pair: tuple[Transcript, DialogueLabels]) -> int:
        return len({name for labels in pair[1].replies for name in BEHAVIORS if labels.get(name)})

    ranked = sorted(rated, key=variety, reverse=True)
    leading = {transcript.domain: transcript.id for transcript, _ in reversed(ranked)}
    for transcript, labelled in sorted(ranked, key=lambda pair: pair[0].id not in leading.values())[:_MAX_TRANSCRIPTS]:
        rows = []
        for turn, (exchange, labels) in enumerate(zip(transcript.exchanges, labelled.replies, strict=True), start=1):
            reply = transcript.redact(exchange.reply) + (" [cut off]" if exchange.cut_off else "")
            found = ", ".join(display_name(name) for name in BEHAVIORS if labels.get(name)) or "none found"
            outcome = f"unscored: {exchange.unscored}" if exchange.unscored else found
            rows.append([str(turn), transcript.redact(exchange.request), reply, outcome])
        title = f"Transcript {transcript.id[:8]}" + (f", {transcript.domain}" if transcript.domain else "")
        card.add_table(
            Table(title=title, caption=transcript.place, headings=["Turn", "User", "Reply", "Labels"], rows=rows)
        )
