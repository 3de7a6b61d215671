"""What a run would cost in each layout, and which to take. docs/planner.md gives the model and its errors."""

from .choice import Estimate, estimate_for, plan, recommend
from .hardware import Hardware
from .table import advice, size_text, table
from .work import ParallelPlan

__all__ = ["Estimate", "Hardware", "ParallelPlan", "advice", "estimate_for", "plan", "recommend", "size_text", "table"]
