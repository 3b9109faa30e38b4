"""The cost of model calls, in US dollars. This package never uses the network."""

from cognition_protocols.prices.price_list import (
    CallCosts,
    PriceList,
    PriceSettings,
    compute_call_costs,
)

__all__ = ["CallCosts", "PriceList", "PriceSettings", "compute_call_costs"]
