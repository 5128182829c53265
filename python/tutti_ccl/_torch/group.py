"""What Tutti's Backend and its ProcessGroup have in common, besides their operations. The names in camel case, here and
in those two, are the ones that torch's C++ looks up."""

from datetime import timedelta

from .operations import Operations


def title_of(name: str, description: str) -> str:
    """What Tutti's reports call the group."""
    return name if description in ("", "undefined") else f"{description} ({name})"


class Group(Operations):
    supports_coalescing = supports_window = supports_abort_hooks = False
    supports_time_estimate = _supports_time_estimate = False

    def name(self) -> str:
        return self._backend_name

    _get_backend_name = name

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.set_timeout(timeout)
        if self._others:
            self._others.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        self._member.abort()
        if self._others:
            self._others.group.abort()

    def shutdown(self) -> None:
        self._member.shutdown()
        if self._others:
            self._others.group.shutdown()

    def _get_sequence_number_for_group(self) -> int:
        """Torch compares these to find ranks that are out of step, which the engine does in every call."""
        return 0

    def _set_sequence_number_for_group(self) -> None:
        pass
