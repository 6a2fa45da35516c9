"""Builds, simulates and validates pipeline schedules. Does not import torch."""

from lowtide.schedules.jobs import BACKWARD, FORWARD, WEIGHTS, Job, Link, Load, Message, Timetable

__all__ = ["BACKWARD", "FORWARD", "WEIGHTS", "Job", "Link", "Load", "Message", "Timetable"]
