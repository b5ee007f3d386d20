"""The models that take part in one run: its subject, an original, and helpers such as a judge."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from truing.catalog import registry
from truing.commands.loading import Target
from truing.commands.options import refuse_unused
from truing.core import distributed, progress
from truing.core.call_log import CallLog, ModelChanged, RemoteModel, RunStopped
from truing.core.components import SubjectKind
from truing.core.fingerprints import fingerprint
from truing.core.runs import CALLS, RunFolder
from truing.core.settings import Trait
from truing.core.subjects import Subject
from truing.core.wording import count

if TYPE_CHECKING:
    from truing.core.plans import Plan


class ModelPool:
    def __init__(self, target: Target, options: Mapping[str, Any]) -> None:
        self.kinds: list[type[SubjectKind]] = []
        self.call_log = CallLog()
        self.members: list[Subject] = []
        self.metered: list[RemoteModel] = []
        private = {name for kind in registry().all(SubjectKind).values() for name in kind.having(Trait.OF_SUBJECT)}
        self._shared = {name: value for name, value in options.items() if name not in private}
        refuse_unused({name: options[name] for name in options if name in private}, target.kinds)
        self.subject = self._open(target, options)
        self._shared |= getattr(self.subject, "shared_options", {})

    def other(self, given: Any) -> Subject:
        return self._open(Target.beside(self.subject, given), self._shared)

    def served(self, model: Subject | None) -> dict[str, str]:
        """For the report: the name under which an endpoint answered."""
        name = self.call_log.served_as(model.address) if isinstance(model, RemoteModel) else None
        return {"served_as": name} if name else {}

    @contextmanager
    def calling(self, plan: "Plan", folder: RunFolder) -> Iterator[None]:
        """Keeps the calls made inside the block in the run's folder. Only the first process makes any."""
        if distributed.rank():
            yield
            return
        # The first model to be measured shows its faults at once. The others would show theirs too late.
        later = {model.fingerprint(): model for model in self.metered if model is not plan.request.unchanged}
        self.call_log.secrets = plan.scope.secrets if plan.scope.redact else []
        try:
            with self.call_log.kept_in(folder.path / CALLS, self._key(plan)):
                if self.metered:
                    progress.say(self._forecast(plan, later))
                with self.call_log.checking():
                    for model in {model.fingerprint(): model for model in self.metered}.values():
                        model.spot_check()
                for model in later.values():
                    model.health_check()
                yield
        except ModelChanged as change:
            raise ModelChanged(
                f"{change} One verdict cannot rest on two models, so the run in {folder.path} does not go on. Put the "
                "first model back to continue it. To measure the present one, give another --out or move that folder."
            ) from None
        except RunStopped as stop:
            if self.call_log.totals["calls"] <= len(later) and folder.give_up_if_empty():
                raise  # A corrected name makes another run, which must find the folder free.
            kept = f"What was done is kept in {folder.path}. Run the command again to continue."
            raise RunStopped("\n".join([str(stop), *(usage.text for usage in self.call_log.usage()), kept])) from None
        finally:
            for model in self.metered:
                model.release()

    def _open(self, target: Target, options: Mapping[str, Any]) -> Subject:
        self.kinds += target.kinds
        opened = target.open(options)
        if isinstance(opened, RemoteModel):
            self.metered.append(opened := opened.joined(self.call_log))
        self.members.append(opened)
        return opened

    def _key(self, plan: "Plan") -> str:
        """A hash that no file of the run holds, and that only someone with the run's inputs can make."""
        if not self.metered:
            return ""
        return fingerprint(["key", plan.scope.contents, getattr(self.subject, "private_content", None)])

    def _forecast(self, plan: "Plan", greeted: Mapping[str, RemoteModel]) -> str:
        replies = dict.fromkeys((model.address for model in self.metered), 0)
        for model, work in plan.work():
            if isinstance(model, RemoteModel):
                replies[model.address] += work.replies
        greetings = [model.address for model in greeted.values()]
        parts = [
            f"{count(calls + greetings.count(address), 'call') if calls else 'an unknown number of calls'} to {address}"
            for address, calls in replies.items()
        ]
        made = self.call_log.totals["calls"]
        return f"Planned: {'; '.join(parts)}." + (f" Made so far: {made:,}." if made else "")
