"""Sweeps on the server in this process."""

from django.utils import timezone

from tests.support.rest import chat_rows
from tests.support.server import Run
from tuneyard.jobs.models import Attempt, Job, Worker
from tuneyard.jobs.scheduling.passes import schedule
from tuneyard.jobs.submit.validation import validate_job
from tuneyard.jobs.sweeps import rounds


class Sweeping:
    """A sweep whose background steps are called by hand, and whose trainers only report."""

    def __init__(self, member, machine, job=None, **settings):
        self.member, self.machine = member, machine
        job = job or member.spec(datasets=[member.upload(chat_rows(60))], training={"max_steps": 90})
        self.id = member.call("POST", "sweeps", {"job": job, **settings})["id"]
        self.validate()
        rounds.advance(self.id)
        self.validate()

    def validate(self):
        for job in Job.objects.filter(trial__sweep=self.id, status="validating"):
            validate_job(job.id)

    def get(self):
        return self.member.call("GET", f"sweeps/{self.id}")

    def column(self, name):
        return [trial[name] for trial in self.get()["trials"]]

    def runs(self):
        """Each queued trial's number and attempt, as devices come free."""
        while True:
            Worker.objects.update(last_seen_at=timezone.now())
            Job.objects.update(not_before=None)
            schedule(timezone.now())
            if not (attempts := list(Attempt.objects.filter(ended_at=None, accepted_at=None))):
                return
            for attempt in attempts:
                run = Run(self.machine.call("POST", f"workers/{self.machine.id}/attempts/{attempt.id}/accept"))
                yield attempt.job.trial.number, run

    def score(self, run, value, **fields):
        round = run.assignment["task"]["round"]
        step = int(90 * round["share"] + 0.5)
        score = {"round": round["number"], "step": step, "metric": "accuracy", "value": value, "rows": 10}
        run.report({"type": "round_score", **score, **fields})
        return step

    def play(self, scores, *last_events):
        """One round, with a score for each trial's number. A trial without one diverges. Returns who took part."""
        played = []
        for number, run in self.runs():
            played.append(number)
            if number not in scores:
                run.finish("failed", code="not_finite", message="The loss became nan.")
                continue
            step = self.score(run, scores[number])
            run.report(*last_events)
            run.commit("result" if step == 90 else "checkpoint", step)
            run.finish("succeeded" if step == 90 else "stopped")
        rounds.advance(self.id)
        return sorted(played)
