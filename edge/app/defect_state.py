"""Sets a defect's state from the command line."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from edge.app.control_client import NotRunningError, send_request
from edge.console.request_models import StateRequest
from edge.core.errors import convert_validation_error
from edge.daemon.settings import SOCKET_NAME
from edge.journal.reader import open_journal
from edge.journal.run_import import append_annotations
from edge.journal.schema import JOURNAL_FILE_NAME
from edge.register.lookup import get_defect_by_id


def set_defect_state(journal_path: Path, defect_id: str, request: Mapping[str, str]) -> None:
    """Record the change through the journal's daemon if it is running, so that outputs send it."""
    try:
        state_request = StateRequest.model_validate(request)
    except ValidationError as error:
        raise convert_validation_error("the state", error) from error
    with open_journal(journal_path) as journal:
        defect = get_defect_by_id(journal, defect_id, journal_path)
    try:
        if journal_path.name != JOURNAL_FILE_NAME:
            raise NotRunningError
        send_request(
            journal_path.with_name(SOCKET_NAME), f"/api/defects/{defect.id}/state", dict(request)
        )
    except NotRunningError:
        append_annotations(
            journal_path,
            [
                defect.create_state_change(
                    state_request.state, state_request.name, state_request.note
                )
            ],
        )
