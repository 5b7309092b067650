"""Schema of the review queue: a narrow table that triggers keep in sync with the events.

It omits test alarms, the reflectors of a reference check, indications that were promoted to alarms,
and findings that a re-analysis repeats. `remove_repeated_findings` removes the repeats: an earlier
release may write to the same journal, so triggers cannot call Python functions.
"""

import sqlite3

from edge.core.events import SEVERITIES
from edge.journal.repeated_findings import remove_repeated_findings

MM_PER_DEGREE = 8  # scales a wheel's angle to the stored along_mm
_RANK_CASES = " ".join(
    f"WHEN '{name}' THEN {rank}" for rank, name in enumerate(reversed(SEVERITIES))
)
_IS_NOT_REFERENCE_CHECK = "run NOT IN (SELECT run FROM events WHERE kind = 'reference')"
_LIST_EVERY_FINDING = """
CREATE TRIGGER IF NOT EXISTS list_every_finding AFTER INSERT ON events
WHEN NEW.kind IN ('alarm', 'indication') BEGIN
    DELETE FROM findings WHERE id = json_extract(NEW.body, '$.raises');
    INSERT OR IGNORE INTO findings SELECT * FROM to_review WHERE seq = NEW.seq;
END"""
_APPLY_LATEST_REVIEWS = """
UPDATE findings SET (judgement, review, judged_at) = (
    SELECT json_extract(body, '$.judgement'), id, at FROM events
    WHERE of = findings.id AND +kind = 'review' ORDER BY seq DESC LIMIT 1
) WHERE EXISTS (SELECT 1 FROM events WHERE of = findings.id AND +kind = 'review')"""
_SELECT_OMITTED_FINDINGS = f"""
SELECT seq FROM events AS finding
WHERE finding.run IN (
    SELECT run FROM events WHERE kind = 'began' AND json_extract(body, '$.reanalyses') IS NOT NULL
) AND seq NOT IN (SELECT seq FROM findings) AND EXISTS (
    SELECT 1 FROM to_review WHERE seq = finding.seq AND {_IS_NOT_REFERENCE_CHECK}
)"""

REVIEW_QUEUE_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS findings (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, run TEXT NOT NULL, line TEXT NOT NULL,
    at REAL NOT NULL, rank INTEGER NOT NULL, rail INTEGER, along_mm REAL, again INTEGER NOT NULL,
    judgement TEXT NOT NULL, review TEXT, judged_at REAL
);
CREATE INDEX IF NOT EXISTS by_gravity ON findings (judgement, rank, at DESC, line);
CREATE INDEX IF NOT EXISTS by_place ON findings (run, along_mm);
CREATE VIEW IF NOT EXISTS to_review AS SELECT
    event.seq, event.id,
    coalesce(json_extract(began.body, '$.reanalyses'), event.run) AS run,
    coalesce(json_extract(began.body, '$.about.line'), '') AS line,
    event.at,
    CASE json_extract(event.body, '$.severity') {_RANK_CASES} ELSE 0 END
        + {len(SEVERITIES)} * (
            event.kind = 'indication' AND json_extract(event.body, '$.by') IS NOT 'person'
        ) AS rank,
    json_extract(event.body, '$.rail') AS rail,
    coalesce(
        json_extract(event.body, '$.position_mm'),
        {MM_PER_DEGREE} * json_extract(event.body, '$.angle_deg')
    ) AS along_mm,
    json_extract(began.body, '$.reanalyses') IS NOT NULL AS again,
    '', NULL, NULL
FROM events AS event LEFT JOIN events AS began ON began.run = event.run AND began.kind = 'began'
WHERE event.kind IN ('alarm', 'indication') AND json_extract(event.body, '$.test') IS NULL
    AND json_extract(began.body, '$.about.reflectors') IS NULL
    AND json_extract(began.body, '$.about.reference') IS NULL;
{_LIST_EVERY_FINDING};
CREATE TRIGGER IF NOT EXISTS list_review AFTER INSERT ON events WHEN NEW.kind = 'review' BEGIN
    UPDATE findings
    SET judgement = json_extract(NEW.body, '$.judgement'), review = NEW.id, judged_at = NEW.at
    WHERE id = NEW.of
        AND (review IS NULL OR judged_at <= NEW.at OR review = json_extract(NEW.body, '$.follows'));
END;
CREATE TRIGGER IF NOT EXISTS list_check AFTER INSERT ON events WHEN NEW.kind = 'reference' BEGIN
    DELETE FROM findings WHERE run = NEW.run;
END;
INSERT OR IGNORE INTO findings SELECT * FROM to_review WHERE {_IS_NOT_REFERENCE_CHECK};
{_APPLY_LATEST_REVIEWS};
"""


def upgrade_review_queue(database: sqlite3.Connection) -> None:
    """Replace the trigger of flawd 0.2, and list the findings that it wrongly omitted.

    That trigger matched re-analysed findings by position alone. The upgrade is one transaction, and
    has no effect on a journal without the trigger.
    """
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'list_finding'").fetchall():
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        database.execute("DROP TRIGGER IF EXISTS list_finding")
        database.execute(_LIST_EVERY_FINDING)
        omitted_seqs = [seq for (seq,) in database.execute(_SELECT_OMITTED_FINDINGS)]
        rows = [(seq,) for seq in omitted_seqs]
        database.executemany("INSERT INTO findings SELECT * FROM to_review WHERE seq = ?", rows)
        database.executemany(f"{_APPLY_LATEST_REVIEWS} AND seq = ?", rows)
        remove_repeated_findings(database, omitted_seqs)
