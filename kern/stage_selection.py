"""Finds the stage of a staged run that was trained for a task."""

import dataclasses
import functools
import threading
from pathlib import Path

from kern.config import Mode, Options
from visrel import checkpoint
from visrel.model_definition import Run
from visrel.run_folder import RunDirectory, load_run

STAGES_DIRECTORY = "stages"

# A stage that is trained on ground-truth boxes also learns their predicates.
_SUITABLE_STAGES: dict[Mode, tuple[Mode, ...]] = {
    "predcls": ("predcls", "sgcls"),
    "sgcls": ("sgcls",),
    "sgdet": (),
}


def _find_stage_checkpoints(run: Run[Options]) -> dict[Mode, Path]:
    """Returns the checkpoints of the earlier stages that `run` descends from.

    They have the same file name as the run's own, which selects the best or the latest epoch.
    """
    if not run.checkpoint_path:
        return {}
    root = run.checkpoint_path.parent
    successor, paths = RunDirectory(root), {}
    for mode in reversed(run.options.earlier_stages):
        stage = RunDirectory(root / STAGES_DIRECTORY / mode)
        path = stage.path / run.checkpoint_path.name
        if not (path.exists() and stage.best.exists()):
            break
        if checkpoint.compute_fingerprint(stage.best) not in successor.read_manifest().data:
            break
        successor, paths[mode] = stage, path
    return paths


class StageSelector:
    """Maps each task to a stage of `run`. An earlier stage is loaded on its first use."""

    def __init__(self, run: Run[Options]) -> None:
        self._run = run
        self._paths = _find_stage_checkpoints(run)
        self._lock = threading.Lock()
        self._get_or_load_stage = functools.cache(self._load_stage)

    def get_stage_name(self, task: Mode) -> Mode:
        names = (name for name in _SUITABLE_STAGES[task] if name in self._paths)
        return next(names, self._run.options.mode)

    def get_stage(self, task: Mode) -> Run[Options]:
        name = self.get_stage_name(task)
        if name not in self._paths:
            return self._run
        with self._lock:
            return self._get_or_load_stage(name)

    def get_backbone_stage(self, task: Mode) -> Run[Options]:
        """Returns the stage that computes the feature map. All stages share a frozen backbone."""
        return self.get_stage(task) if self._run.options.trains_backbone else self._run

    def _load_stage(self, name: Mode) -> Run[Options]:
        from kern.paper import PAPER  # Deferred, because that module imports this one's users.

        stage = load_run(PAPER, self._paths[name], self._run.options.precision)
        return dataclasses.replace(stage, cache=self._run.cache)
