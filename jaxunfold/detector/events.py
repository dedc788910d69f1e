"""A response from more simulated events than fit in memory."""

from __future__ import annotations

from jaxunfold._core import ArrayLike
from jaxunfold.detector.collector import EventCollector
from jaxunfold.detector.generated import GeneratedLike
from jaxunfold.detector.outside import OUTSIDE_UNCERTAINTY
from jaxunfold.detector.response import Response


class ResponseBuilder(EventCollector):
    """`Response.from_events` in steps: `add` the events chunk after chunk, then ask for the `response`."""

    def response(
        self,
        generated: GeneratedLike | None = None,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
        *,
        fakes_uncertainty: ArrayLike = 0.0,
    ) -> Response:
        """The response of the events so far; the arguments are those of `Response.from_events`."""
        return Response.from_parts(self.parts(generated, outside_uncertainty, fakes_uncertainty))
