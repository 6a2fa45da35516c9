"""Pipeline schedules as data, with one validator and one simulator. Does not import torch."""

from lowtide.schedules.jobs import BACKWARD, FORWARD, WEIGHTS, Job, Link, Load, Message, Timetable

__all__ = ["BACKWARD", "FORWARD", "WEIGHTS", "Job", "Link", "Load", "Message", "Timetable"]
