"""Says what to change. Each file in `kinds` is one function of a report; `ranking` orders what they find."""

from flopwatch.advice.ranking import Advice, advise

__all__ = ["Advice", "advise"]
