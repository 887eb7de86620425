"""The pass that gathers, plans and applies. `loop.Agent` ties its parts together."""
