"""Strict loopback fakes of hosted model APIs, written from the providers' documentation and SDK types."""

from .faults import FAULTS, NO_CREDIT
from .replies import get_answer_distribution
from .rules import ROUTE_RULES, RULES, Rules
from .server import Fake, serve

__all__ = ["FAULTS", "NO_CREDIT", "ROUTE_RULES", "RULES", "Fake", "Rules", "get_answer_distribution", "serve"]
