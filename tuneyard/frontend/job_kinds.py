"""How the pages present each kind of work that is listed as a job. The job page's templates have it as `kind`."""

from tuneyard.jobs.models import Job


class JobPresentation:
    is_planned = True
    """The server knows its data and its steps in advance, so it has stages, a time left and a verdict."""
    deletes_checkpoints_early = False
    """Users may delete its named checkpoints before it has ended."""
    has_alias = False
    """Its script may know it by another id."""
    created = "submitted"
    saved_when = "it is saved"
    cancel_question = "Cancel this job? It cannot be resumed."
    # Where these are empty, the page has words of its own, or says nothing.
    running = result_name = settings_note = machine_note = clone_warning = ""

    def can_resume(self, job: Job) -> bool:
        is_waiting = job.as_trial is not None and job.as_trial.is_waiting
        return (job.status == Job.Status.PAUSED and not is_waiting) or job.is_resumable


class RunPresentation(JobPresentation):
    is_planned = False
    deletes_checkpoints_early = True
    has_alias = True
    created = "opened"
    saved_when = "the script has saved it"
    cancel_question = "Cancel this run? Its script's calls will fail, and what it has not saved is lost."
    running = "Loaded, and doing what its script asks"
    result_name = "Final adapter"
    settings_note = (
        "A script drives this run through the training API. Its data and its learning rate are the script's own."
    )
    machine_note = "Shared with the team's other runs and chats on this model"
    clone_warning = "It is an interactive run, whose data and schedule are in its own script. Add data to train on."

    def can_resume(self, job: Job) -> bool:
        # A run that is only idle also shows as paused, but comes back with its next call.
        return job.status == Job.Status.PAUSED and job.run.is_paused


_BY_KIND = {"job": JobPresentation(), "run": RunPresentation()}


def presentation(job: Job) -> JobPresentation:
    return _BY_KIND[job.kind_name]
