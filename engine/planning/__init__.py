"""What a run would cost on each grid, and which grid to take."""

from .planner import Estimate, Hardware, estimate_for, plan, recommend, size_text, table

__all__ = ["Estimate", "Hardware", "estimate_for", "plan", "recommend", "size_text", "table"]
