"""Frozen copies of models for inference, with their weights rounded and packed for the CPU kernel."""

from swinkit.optimizing.frozen import Frozen, freeze, refuse_frozen
from swinkit.optimizing.plans import Plan, describe_precisions, plan_for

__all__ = ["Frozen", "Plan", "describe_precisions", "freeze", "plan_for", "refuse_frozen"]
