"""Sends rag-guard's scores as OpenTelemetry evaluation events."""

from rag_guard_otel.sink import OtelSink

__all__ = ["OtelSink"]
