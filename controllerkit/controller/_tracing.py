"""An OpenTelemetry span for each run, if the program has set up a tracer provider."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

from controllerkit.controller._run import Requeue, current_run, not_ready


def traced(name: str, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the call of a reconcile. With tracing off this is `call` itself, and imports nothing."""
    if "opentelemetry.trace" not in sys.modules:
        return call
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return call
    tracer = provider.get_tracer("controllerkit")

    async def in_span(key: Any) -> Any:
        run = current_run.get()
        assert run is not None
        attributes = {f"controllerkit.{field}": value for field, value in run.log_fields().items()}
        with tracer.start_as_current_span(f"reconcile {name}", attributes=attributes) as span:
            try:
                result = await call(key)
            except asyncio.CancelledError:
                # The SDK takes only an `Exception` for a failure, and a timeout arrives as this.
                span.set_status(trace.StatusCode.ERROR, "cancelled")
                raise
            except Exception as error:
                if (wait := not_ready(error, cleaning=run.cleaning)) is None:
                    raise
                span.set_attribute("controllerkit.waiting_for", wait.reason)
            else:
                if isinstance(result, Requeue):
                    after = run.schedule.delay_of(result)
                    span.set_attribute("controllerkit.requeue_after", float(after))
                return result
        raise wait  # Outside the span, which would record it as a failure.

    return in_span
