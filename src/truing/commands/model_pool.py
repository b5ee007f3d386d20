"""The models that take part in one run: its subject, an original, and helpers such as a judge."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from truing.catalog import registry
from truing.commands.loading import Target
from truing.commands.options import refuse_unused
from truing.core import distributed, progress
from truing.core.call_log import Changed, Ledger, Metered, Stopped
from truing.core.components import SubjectKind
from truing.core.fingerprints import fingerprint
from truing.core.runs import CALLS, RunFolder
from truing.core.settings import Trait
from truing.core.subjects import Subject
from truing.core.wording import count

if TYPE_CHECKING:
    from truing.core.plans import Plan


class Cast:
    def __init__(self, target: Target, options: Mapping[str, Any]) -> None:
        self.kinds: list[type[SubjectKind]] = []
        self.ledger = Ledger()
        self.members: list[Subject] = []
        self.metered: list[Metered] = []
        private = {name for kind in registry().all(SubjectKind).values() for name in kind.having(Trait.OF_SUBJECT)}
        self._shared = {name: value for name, value in options.items() if name not in private}
        refuse_unused({name: options[name] for name in options if name in private}, target.kinds)
        self.subject = self._open(target, options)
        self._shared |= getattr(self.subject, "shared_options", {})

    def other(self, given: Any) -> Subject:
        return self._open(Target.beside(self.subject, given), self._shared)

    def served(self, model: Subject | None) -> dict[str, str]:
        """For the report: the name under which an endpoint answered."""
        name = self.ledger.served_as(model.address) if isinstance(model, Metered) else None
        return {"served_as": name} if name else {}

    @contextmanager
    def calling(self, plan: "Plan", folder: RunFolder) -> Iterator[None]:
        """Keeps the calls made inside the block in the run's folder. Only the first process makes any."""
        if distributed.rank():
            yield
            return
        # The first model to be measured shows its faults at once. The others would show theirs too late.
        later = {model.fingerprint(): model for model in self.metered if model is not plan.request.unchanged}
        self.ledger.secrets = plan.scope.secrets if plan.scope.redact else []
        try:
            with self.ledger.kept_in(folder.path / CALLS, self._key(plan)):
                if self.metered:
                    progress.say(self._forecast(plan, later))
                with self.ledger.checking():
                    for model in {model.fingerprint(): model for model in self.metered}.values():
                        model.spot_check()
                for model in later.values():
                    model.greet()
                yield
        except Changed as change:
            raise Changed(
                f"{change} One verdict cannot rest on two models, so the run in {folder.path} does not go on. Put the "
                "first model back to continue it. To measure the present one, give another --out or move that folder."
            ) from None
        except Stopped as stop:
            if self.ledger.totals["calls"] <= len(later) and folder.give_up_if_empty():
                raise  # A corrected name makes another run, which must find the folder free.
            kept = f"What was done is kept in {folder.path}. Run the command again to continue."
            raise Stopped("\n".join([str(stop), *(usage.text for usage in self.ledger.usage()), kept])) from None
        finally:
            for model in self.metered:
                model.release()

    def _open(self, target: Target, options: Mapping[str, Any]) -> Subject:
        self.kinds += target.kinds
        opened = target.open(options)
        if isinstance(opened, Metered):
            self.metered.append(opened := opened.joined(self.ledger))
        self.members.append(opened)
        return opened

    def _key(self, plan: "Plan") -> str:
        """A hash that no file of the run holds, and that only someone with the run's inputs can make."""
        if not self.metered:
            return ""
        return fingerprint(["key", plan.scope.contents, getattr(self.subject, "private_content", None)])

    def _forecast(self, plan: "Plan", greeted: Mapping[str, Metered]) -> str:
        replies = dict.fromkeys((model.address for model in self.metered), 0)
        for model, work in plan.work():
            if isinstance(model, Metered):
                replies[model.address] += work.replies
        greetings = [model.address for model in greeted.values()]
        parts = [
            f"{count(calls + greetings.count(address), 'call') if calls else 'an unknown number of calls'} to {address}"
            for address, calls in replies.items()
        ]
        made = self.ledger.totals["calls"]
        return f"Planned: {'; '.join(parts)}." + (f" Made so far: {made:,}." if made else "")
