"""State that is stored as JSON across restarts."""

from pydantic import BaseModel, ConfigDict, model_validator

# flawd 0.1.1 wrote both keys into each open rail run. The run's events hold the same data.
OBSOLETE_RUN_KEYS = frozenset({"plan", "landmarks"})


class PersistentState(BaseModel):
    """The base class of stored state, whose field names are a stored format.

    An unknown key raises ValidationError. Otherwise a renamed field would silently take its
    default, such as "no reflector was missed".
    """

    # defer_build keeps imports fast.
    model_config = ConfigDict(defer_build=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_obsolete_keys(cls, data: object) -> object:
        if isinstance(data, dict) and data.keys() >= OBSOLETE_RUN_KEYS:
            return {key: value for key, value in data.items() if key not in OBSOLETE_RUN_KEYS}
        return data
