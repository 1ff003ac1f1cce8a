"""The trackers behind one interface. Any call may block or raise.

The worker's paths, packages, environment and other devices are the operator's, and the tracker's account is a user's.
So all that the clients would collect by themselves is turned off.
"""

from typing import Any, Literal, Protocol

from tuneyard.spec.tracking import Swanlab, Wandb
from tuneyard.spec.workfolder import TrainerTask

START_SECONDS = 60

Outcome = Literal["succeeded", "stopped", "failed"]


class Client(Protocol):
    name: Literal["wandb", "swanlab", "mlflow"]
    title: str
    key_variable: str
    mode_variable: str
    folder_variable: str

    def open(self, folder: str) -> str | None:
        """Starts the job's run, or continues it. Returns its address, unless the client is offline."""

    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def conclude(self, step: int, verdict: str, figures: dict[str, float]) -> None: ...

    def finish(self, outcome: Outcome) -> None: ...


class WandbClient(Client):
    name, title, key_variable = "wandb", "W&B", "WANDB_API_KEY"
    mode_variable, folder_variable = "WANDB_MODE", "WANDB_DIR"

    def __init__(self, task: TrainerTask, settings: Wandb) -> None:
        self._task = task
        self._settings = settings

    def open(self, folder: str) -> str | None:
        import wandb

        self._run = wandb.init(
            id=self._task.job_id,
            resume="allow",
            name=self._settings.name or self._task.spec.name,
            project=self._settings.project,
            entity=self._settings.entity,
            tags=self._settings.tags,
            config=run_config(self._task),
            dir=folder,
            settings=wandb.Settings(
                init_timeout=START_SECONDS,
                silent=True,
                console="off",
                host="tuneyard",
                disable_git=True,
                save_code=False,
                sagemaker_disable=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )
        # W&B's own step may only rise, but a resumed job repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")
        return None if self._run.offline else self._run.url

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def conclude(self, step: int, verdict: str, figures: dict[str, float]) -> None:
        self._run.summary.update({"verdict": verdict, **figures})

    def finish(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome == "failed"))


class SwanlabClient(Client):
    name, title, key_variable = "swanlab", "SwanLab", "SWANLAB_API_KEY"
    mode_variable, folder_variable = "SWANLAB_MODE", "SWANLAB_LOG_DIR"

    def __init__(self, task: TrainerTask, settings: Swanlab) -> None:
        self._task = task
        self._settings = settings

    def open(self, folder: str) -> str | None:
        import swanlab

        probes = ("hardware", "runtime", "requirements", "conda", "git", "swanlab", "monitor")
        self._run = swanlab.init(
            id=self._task.job_id,
            resume="allow",
            name=self._settings.name or self._task.spec.name,
            project=self._settings.project,
            workspace=self._settings.workspace,
            tags=self._settings.tags,
            config=run_config(self._task),
            log_dir=folder,
            # Its default is to go on offline, into a folder that nobody would ever send.
            on_online_error="raise",
            settings=swanlab.Settings(
                interactive=False,
                terminal=swanlab.Settings.Terminal(proxy_type="none"),
                probe=swanlab.Settings.Probe.model_validate(dict.fromkeys(probes, False)),
            ),
        )
        return self._run.url if self._run.mode == "online" else None

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step)

    def conclude(self, step: int, verdict: str, figures: dict[str, float]) -> None:
        self._run.config.update({"verdict": verdict})
        self._run.log(figures, step=step)

    def finish(self, outcome: Outcome) -> None:
        if outcome == "failed":
            self._run.finish("crashed", error="The job's page in Tuneyard says why.")
        else:
            self._run.finish("success" if outcome == "succeeded" else "aborted")


def run_config(task: TrainerTask) -> dict[str, Any]:
    return task.spec.model_dump(mode="json", exclude={"tracking"})
