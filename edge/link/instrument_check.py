"""The check that incoming data is from the instrument that the profile describes."""

from __future__ import annotations

from edge.core.faults import Fault, FaultCode
from edge.core.messages import InstrumentSettings, Message, RecordingHeader, Session
from edge.link.profile import Profile, serialize_profile

STATE_KEY = "instrument"
MAX_NAME_LENGTH = 64


class InstrumentCheck:
    """Tracks the name that the instrument reports, and compares it with the profile.

    An instrument may report its name only once, so the name is persisted across restarts. It is
    valid until another name is reported, or until a session is received from its start without one.
    """

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.name = profile.name  # the name that the instrument reports
        self._name_session: int | None = None  # in which the name was reported
        self._session: int | None = None
        # True while reading a backlog that was recorded before the profile changed.
        self._has_other_profile = False

    def handle_message(self, message: Message) -> None:
        match message:
            case InstrumentSettings():
                self.name, self._name_session = message.instrument[:MAX_NAME_LENGTH], self._session
            case Session():
                self._session = message.number
                if message.is_from_start and message.number != self._name_session:
                    self.name = self._profile.name
            case RecordingHeader(profile=None):
                self._has_other_profile = not self._matches_profile(message.instrument)
            case RecordingHeader():
                self._has_other_profile = message.profile != serialize_profile(self._profile)

    def _matches_profile(self, name: str) -> bool:
        return name.casefold() == self._profile.name.casefold()

    def create_mismatch_fault(self, description: str) -> Fault:
        detail = f"{description}, which does not fit the profile {self._profile.name}"
        return Fault(FaultCode.WRONG_INSTRUMENT, detail)

    def get_fault(self) -> Fault | None:
        if not self._matches_profile(self.name):
            return self.create_mismatch_fault(f"calls itself {self.name!r}")
        if self._has_other_profile:
            return self.create_mismatch_fault("was recorded under another profile")
        return None

    def save_state(self) -> dict[str, str]:
        return {
            STATE_KEY: ""
            if self._matches_profile(self.name)
            else f"{self._name_session or 0} {self.name}"
        }

    def restore_state(self, saved: str | None) -> None:
        if saved:
            session, _, name = saved.partition(" ")
            self._name_session, self.name = int(session), name
