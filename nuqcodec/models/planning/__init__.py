"""Selects a type for each tensor of a model, and writes nothing. The entry point is `plan.plan_quantization`."""
