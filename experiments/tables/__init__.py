"""The accuracy tables of docs/results.md: the flags of their runs, and their metrics."""

from experiments.tables import dsr, kern, reasoning, referring

TABLES = referring.TABLES | dsr.TABLES | kern.TABLES | reasoning.TABLES
