"""The models that take part in one run: its subject, an original, and helpers such as a judge."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from truing.catalog import registry
from truing.core import distributed, progress
from truing.core.call_log import CallLog, ModelChanged, RemoteModel, RunStopped
from truing.core.components import SubjectKind
from truing.core.fingerprints import fingerprint
from truing.core.runs import CALLS, RunFolder
from truing.core.scope import Scope
from truing.core.settings import Trait
from truing.core.subjects import Attachment, Model, Subject, Work
from truing.core.wording import count
from truing.run.loading import Kind, kind_of, open_subject, resolve
from truing.run.options import helper_fields, refuse_unused
from truing.run.request import Request

Workload = Sequence[tuple[Subject, Work]]
"""What each model has to do. The first is the first to be measured."""


class ModelPool:
    def __init__(self, request: Request) -> None:
        self.kinds: list[type[SubjectKind]] = []
        self.call_log = CallLog()
        methods = [*(check.settings for check in request.checks), *request.steps.values(), request.repair]
        given = (getattr(one, name) for one in filter(None, methods) for name in helper_fields([type(one)]))
        helpers = [one for some in given for one in (some if isinstance(some, tuple) else [some])]
        self.call_log.helpers = [one for one in helpers if isinstance(one, str)]
        self.call_log.helpers += [one.address for one in helpers if isinstance(one, RemoteModel)]
        self.members: list[Subject] = []
        self.remote: list[RemoteModel] = []
        options, self._kind = request.options, request.kind
        private = {name for kind in registry().all(SubjectKind).values() for name in kind.having(Trait.OF_SUBJECT)}
        self._shared = {name: value for name, value in options.items() if name not in private}
        refuse_unused({name: options[name] for name in options if name in private}, filter(None, [request.kind]))
        self.subject = self._open(request.target, request.kind, options)
        if isinstance(self.subject, Model):
            self._shared |= self.subject.shared_options

    def open(self, given: Any) -> Subject:
        """Another model of the run, with the device and the precision of the subject."""
        target = resolve(given)
        if isinstance(target, Attachment):
            target = target.attach_to(self.subject)
        elif isinstance(self.subject, Model):
            target = self.subject.complete(target)
        return self._open(target, kind_of(target), self._shared)

    def served(self, model: Subject | None) -> dict[str, str]:
        """For the report: the name under which an endpoint answered."""
        name = self.call_log.served_as(model.address) if isinstance(model, RemoteModel) else None
        return {"served_as": name} if name else {}

    @contextmanager
    def calling(self, work: Workload, scope: Scope, folder: RunFolder) -> Iterator[None]:
        """Keeps the calls made inside the block in the run's folder. Only the first process makes any."""
        if distributed.rank():
            yield
            return
        # The first model to be measured shows its faults at once. The others would show theirs too late.
        later = {model.fingerprint(): model for model in self.remote if model is not work[0][0]}
        self.call_log.secrets = scope.secrets if scope.redact else []
        try:
            with self.call_log.logging_to(folder.path / CALLS, self._key(scope)):
                if self.remote:
                    progress.say(self._describe_planned_calls(work, later))
                with self.call_log.deferring_writes():
                    for model in {model.fingerprint(): model for model in self.remote}.values():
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
            if self.call_log.totals["calls"] <= len(later) and folder.release_if_empty():
                raise  # A corrected name makes another run, which must find the folder free.
            kept = f"What was done is kept in {folder.path}. Run the command again to continue."
            raise RunStopped("\n".join([str(stop), *(usage.text for usage in self.call_log.usage()), kept])) from None
        finally:
            for model in self.remote:
                model.release()

    def _open(self, target: Any, kind: Kind, options: Mapping[str, Any]) -> Subject:
        self.kinds += filter(None, [kind])
        opened = open_subject(target, kind, options)
        if isinstance(opened, RemoteModel):
            self.remote.append(opened := opened.joined(self.call_log))
        self.members.append(opened)
        return opened

    def _key(self, scope: Scope) -> str:
        """A hash that no file of the run holds, and that only someone with the run's inputs can make."""
        if not self.remote:
            return ""
        return fingerprint(["key", scope.contents, self._kind and self._kind.private_content(self.subject)])

    def _describe_planned_calls(self, workload: Workload, checked: Mapping[str, RemoteModel]) -> str:
        replies = dict.fromkeys((model.address for model in self.remote), 0)
        for model, work in workload:
            if isinstance(model, RemoteModel):
                replies[model.address] += work.replies
        extra = [model.address for model in checked.values()]
        parts = [
            f"{count(calls + extra.count(address), 'call') if calls else 'an unknown number of calls'} to {address}"
            for address, calls in replies.items()
        ]
        parts += ["one more for each text that is scored"] * any(model.is_scoring for model in self.remote)
        made = self.call_log.totals["calls"]
        return f"Planned: {'; '.join(parts)}." + (f" Made so far: {made:,}." if made else "")
