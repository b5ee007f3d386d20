"""Subjects that are only data, such as a file of predictions."""

from truing.core.subjects import Capability, Work


class DataSubject:
    """The members of a `Subject` that follow from its having nothing to load or to run."""

    capabilities = frozenset[Capability]()

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """It holds nothing heavy."""
