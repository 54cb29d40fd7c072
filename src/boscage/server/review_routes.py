"""The review page's routes. None of them reveals a case's stage or score before the case has a verdict."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from boscage.data.records import format_scalar
from boscage.review.cases import Case, ConflictError, VerdictRecord
from boscage.review.queue import ReviewQueue


class ReviewerRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", json_schema_extra={"examples": [{"reviewer": "name"}]})
    reviewer: str


class CaseRequest(ReviewerRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"reviewer": "name", "id": "17"}]})
    id: str


class VerdictRequest(CaseRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"reviewer": "name", "id": "17", "verdict": "negative"}]})
    verdict: Literal["positive", "negative"]
    note: str = ""


class CaseValue(BaseModel):
    """One column of a case. `value` is a string, because JavaScript rounds large integers, or null if it is missing."""

    column: str
    value: str | None
    is_key: bool


class CaseResponse(BaseModel):
    id: str
    values: list[CaseValue]


class ReviewPageState(BaseModel):
    """The page's state. `backlog` counts the cases without a verdict, and `skipped` those that the reviewer skipped."""

    case: CaseResponse | None
    backlog: int
    skipped: int
    recent: list[VerdictRecord]
    positive_class: str


class HistoryResponse(BaseModel):
    case: CaseResponse
    answers: list[VerdictRecord]


def create_review_router(queue: ReviewQueue, positive_class: str) -> APIRouter:
    """Build the routes under /review. The handlers' docstrings appear in the API documentation."""
    router = APIRouter(prefix="/review", tags=["Review"])

    def build_page_state(reviewer: str, case: Case | None) -> ReviewPageState:
        return ReviewPageState(
            case=_build_case_response(case) if case else None,
            backlog=queue.backlog(),
            skipped=queue.skipped(reviewer),
            recent=queue.recent(reviewer),
            positive_class=positive_class,
        )

    @router.post("/next")
    def lease_next_case(body: ReviewerRequest) -> ReviewPageState:
        """Return the case that is leased to the reviewer, or else lease the next one."""
        return build_page_state(body.reviewer, queue.next_case(body.reviewer))

    @router.post("/verdict")
    def record_verdict(body: VerdictRequest) -> VerdictRecord:
        """Record a verdict. It is on disk before the response is sent, and the request is idempotent."""
        return queue.record(body.id, body.verdict, body.reviewer, body.note)

    @router.post("/correct")
    def correct_verdict(body: VerdictRequest) -> VerdictRecord:
        """Replace a verdict. The previous verdict stays in the history."""
        return queue.correct(body.id, body.verdict, body.reviewer, body.note)

    @router.post("/skip")
    def skip_case(body: CaseRequest) -> ReviewPageState:
        """Release a case to the other reviewers, and lease the next one."""
        queue.skip(body.id, body.reviewer)
        return lease_next_case(body)

    @router.post("/undo")
    def undo_action(body: CaseRequest) -> ReviewPageState:
        """Withdraw the reviewer's verdict or skip, and lease that case again."""
        return build_page_state(body.reviewer, queue.undo(body.id, body.reviewer))

    @router.post("/restore")
    def restore_skipped(body: ReviewerRequest) -> ReviewPageState:
        """Make the reviewer's skipped cases available to them again."""
        queue.restore_skipped(body.reviewer)
        return lease_next_case(body)

    @router.get("/history")
    def get_history(id: str) -> HistoryResponse:
        """Return a case that has a verdict, and all its verdicts, oldest first."""
        records = queue.history(id)
        if not records or records[-1].verdict == "withdrawn":
            raise ConflictError("This case has no verdict yet.")
        return HistoryResponse(case=_build_case_response(queue.case(id)), answers=records)

    return router


def _build_case_response(case: Case) -> CaseResponse:
    values = [
        CaseValue(column=name, value=format_scalar(value), is_key=name in case.key_columns)
        for name, value in case.values.items()
    ]
    return CaseResponse(id=case.id, values=values)
