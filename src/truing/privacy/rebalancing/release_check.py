"""`disclosure` as the repair runs it, knowing how the table was made."""

from truing.core.scope import Scope
from truing.data.tables import Table
from truing.privacy.disclosure.check import DisclosureCheckImpl
from truing.privacy.disclosure.comparison import Comparison
from truing.privacy.rebalancing.settings import ReleaseDisclosure


class ReleaseDisclosureImpl(DisclosureCheckImpl):
    def __init__(self, settings: ReleaseDisclosure, scope: Scope) -> None:
        super().__init__(settings, scope)
        self._real = settings.fitted_on

    def _compare(self, table: Table) -> Comparison:
        """Noise can look like other units or categories, and `--limit` would only leave the attacks undecided."""
        assert self._real
        return Comparison(table, self._real, None, self._settings, self._scope.seed, None, is_aligned=True)
