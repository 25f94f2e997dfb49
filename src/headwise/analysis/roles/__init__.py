"""What each head does, measured against chance."""

from headwise.analysis.roles.detectors import DESCRIPTIONS
from headwise.analysis.roles.find import find_roles
from headwise.analysis.roles.result import Roles

__all__ = ["DESCRIPTIONS", "Roles", "find_roles"]
